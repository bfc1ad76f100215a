"""The format of NVIDIA's ModelOpt, which vLLM, SGLang and TensorRT-LLM read.

Every scale multiplies. A checkpoint describes itself in config.json, in a side file, or in both.
"""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from fp8q._activations import ActivationScale, InputRounding, input_qmax
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._checkpoint.inventory import CONFIG
from fp8q._dtypes import E4M3, F32, DType
from fp8q._formats.assembly import assemble, assemble_stack_inputs_first, companion, describe, is_fp8, reshaped
from fp8q._formats.format import Fault, Format, Layout, Reader, Unsupported, codes_tensor, scales_shape, strings
from fp8q._formats.model_types import NUMBER, LoaderRules, loader_rules
from fp8q._schemes import FP8_BLOCK, FP8_ROW, FP8_STATIC, MXFP8, NVFP4, NVFP4_W4A4, WHOLE, Scheme
from fp8q._text import counted, listed
from fp8q._weights import Encoding, Module, Packing, Quantized, Role, module_name

_SIDE_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
_ALGORITHMS = {
    FP8_STATIC: "FP8",
    NVFP4_W4A4: "NVFP4",
    NVFP4: "W4A16_NVFP4",
    FP8_ROW: "FP8_PER_CHANNEL_PER_TOKEN",
    FP8_BLOCK: "FP8_PB_WO",
    MXFP8: "MXFP8",
}
_SCHEMES = {name: scheme for scheme, name in _ALGORITHMS.items()}
_SCHEMES |= {"FP8_BLOCK_SCALES": FP8_BLOCK, "NVFP4_AWQ": NVFP4_W4A4}
# How engines round the inputs where no scale is stored. They do so for FP8_PB_WO too, despite its name.
_DYNAMIC_INPUTS = {FP8_ROW: FP8_ROW, FP8_BLOCK: describe(E4M3, (1, 128), F32), MXFP8: MXFP8}
_WHOLE_MODEL = ""
_PLAIN_NAME = re.compile(r"[\w.]+")
# Engines recognise the side file by this name. The version is that of the layout which fp8q follows.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
_FP8_CACHE = {"num_bits": 8, "type": "float", "dynamic": False}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\..*")
# If a list names one of these, SGLang leaves it unquantized in every layer.
_MATCHED_BY_LEAF = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


class ModelOpt(Format):
    name = "modelopt"
    schemes = tuple(scheme.name for scheme in _ALGORITHMS)
    needs_config = True
    turns_on_fp8_cache = True
    converts_head = True

    def encoding(self, scheme: Scheme) -> Encoding:
        return Encoding(scheme, global_scale_divides=False)

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        scheme = encoding.scheme
        tensors: dict[Role, Tensor] = {
            "codes": codes_tensor(weight_name, encoding, shape),
            "scales": Tensor(f"{weight_name}_scale", scheme.scales.container, _scales_shape(scheme, shape)),
        }
        if scheme.has_global_scale:
            tensors["global_scale"] = Tensor(f"{weight_name}_scale_2", F32.name, ())
        return Module(module_name(weight_name), tensors)

    def input_scale(self, module: str, scheme: Scheme, dtype: DType) -> ActivationScale:
        return ActivationScale(Tensor(f"{module}.input_scale", F32.name, ()), "input", module, qmax=input_qmax(scheme))

    def cache_scales(self, attention: str, dtype: DType) -> tuple[ActivationScale, ...]:
        keys, values = (Tensor(f"{attention}.{leaf}", F32.name, ()) for leaf in ("k_proj.k_scale", "v_proj.v_scale"))
        return ActivationScale(keys, "keys", attention), ActivationScale(values, "values", attention)

    def quantization_config(self, layout: Layout) -> dict[str, Any]:
        modules = {scheme: _by_layer(names) for scheme, names in layout.quantized.items()}
        if len(modules) == 1:
            algorithm = _algorithm(*modules)
        else:
            layers = {name: _algorithm(scheme) for scheme, names in modules.items() for name in names}
            algorithm = {"quant_algo": _MIXED, "quantized_layers": layers}
        quantized = "\n".join(name for names in modules.values() for name in names)
        return {
            "quant_method": self.name,
            **algorithm,
            "ignore": [_exclusion(name, quantized) for name in _by_layer(layout.dense + layout.exact_dense)],
            **({"kv_cache_scheme": _FP8_CACHE} if layout.cache_scales else {}),
            "producer": _PRODUCER,
        }

    def side_files(self, quantization_config: dict[str, Any], source: Checkpoint) -> dict[str, dict[str, Any]]:
        declared = quantization_config
        shared_keys = ["quant_algo", "group_size", "quantized_layers"]
        section = {key: declared[key] for key in shared_keys if key in declared}
        section["kv_cache_quant_algo"] = "FP8" if "kv_cache_scheme" in declared else None
        section["exclude_modules"] = declared["ignore"]
        return {_SIDE_FILE: {"producer": _PRODUCER, "quantization": section}}

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        descriptions = _find_descriptions(checkpoint)
        return _Reader(checkpoint, descriptions) if descriptions else None


def _scales_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    *experts, rows, columns = scales_shape(scheme, shape)
    by_block = {FP8_STATIC.block: (), FP8_ROW.block: (rows,), FP8_BLOCK.block: (rows, 1, columns, 1)}
    return (*experts, *by_block.get(scheme.block, (rows, columns)))


def _algorithm(scheme: Scheme) -> dict[str, Any]:
    group_size = scheme.block[1]
    return {"quant_algo": _ALGORITHMS[scheme]} | ({} if group_size == WHOLE else {"group_size": group_size})


def _by_layer(modules: Iterable[str]) -> list[str]:
    """The modules, with one name for all the routed experts of a layer. That is the name that engines look up."""
    return list(dict.fromkeys(_ONE_EXPERT.sub(r"\1", name) for name in modules))


def _exclusion(module: str, quantized: str) -> str:
    """The glob for an unquantized module. `quantized` has the name of a quantized one on each line.

    vLLM also reads a glob as a substring, so `mlp.gate` would cover `mlp.gate_up_proj`. `mlp.gat[e]` does not.
    """
    glob, leaf = module.replace(NUMBER, "*"), module.rpartition(".")[2]
    covers_more = (leaf if leaf in _MATCHED_BY_LEAF else glob) in quantized
    return f"{glob[:-1]}[{glob[-1]}]" if covers_more else glob


class _Description:
    """What one file says about the quantization."""

    def __init__(self, file: str, section: dict[str, Any], loader: LoaderRules) -> None:
        self.file, self._loader = file, loader
        self.is_mixed = str(section["quant_algo"]).upper() == _MIXED
        layers = section.get("quantized_layers") if self.is_mixed else {_WHOLE_MODEL: section}
        layers = layers if isinstance(layers, dict) else {}
        layers = {name: each for name, each in layers.items() if isinstance(each, dict) and each.get("quant_algo")}
        self.schemes = {name: _scheme(each) for name, each in layers.items()}
        self.uses_awq = any("AWQ" in str(each["quant_algo"]).upper() for each in layers.values())
        self.weight_only = _has_no_activations(section)
        self.cache = _cache_algorithm(section)
        self.excluded = strings(section.get("ignore", section.get("exclude_modules")))
        globs = [entry for entry in self.excluded if not _PLAIN_NAME.fullmatch(entry)]
        self._names = set(self.excluded)
        self._matches_glob = re.compile("|".join(map(fnmatch.translate, globs or [""]))).match

    def scheme_of(self, module: str) -> Scheme | None:
        """A mixed model may list a layer's experts under one name."""
        if not self.is_mixed:
            return self.schemes.get(_WHOLE_MODEL)
        listed_as = (parent for name in self._loader.names(module) for parent in _and_parents(name))
        return next((self.schemes[name] for name in listed_as if name in self.schemes), None)

    def excludes(self, module: str) -> bool:
        return any(name in self._names or self._matches_glob(name) for name in _and_parents(module))

    def may_exclude(self, module: str) -> bool:
        """By the most lenient loader's rule: an entry is a glob, or any part of the name."""
        if not self.excluded:  # older versions listed nothing, and left it to loaders to skip the head
            return module.endswith("lm_head")
        names = self._loader.names(module)
        return any(map(self.excludes, names)) or any(entry in name for name in names for entry in self.excluded)


def _find_descriptions(checkpoint: Checkpoint) -> list[_Description]:
    """vLLM and SGLang go by the first, and TensorRT-LLM by the last. Empty for another format."""
    declared = checkpoint.config.quantization or {}
    if not str(declared.get("quant_method", "modelopt")).lower().startswith("modelopt"):
        return []
    documents = {CONFIG: declared, _SIDE_FILE: checkpoint.side_document(_SIDE_FILE)}
    sections = {file: document.get("quantization", document) for file, document in documents.items()}
    sections = {file: each for file, each in sections.items() if isinstance(each, dict) and "quant_algo" in each}
    found = [_Description(file, section, loader_rules(checkpoint.config)) for file, section in sections.items()]
    # config.json may say only that the model is mixed, and leave the list of layers to the side file.
    return [each for each in found if each.schemes] or found


class _Reader(Reader):
    needs_cache_scales = False  # ModelOpt leaves out scales of 1, which engines assume

    def __init__(self, checkpoint: Checkpoint, descriptions: list[_Description]) -> None:
        super().__init__(checkpoint)
        self._descriptions, self._first = descriptions, descriptions[0]
        self.side_files = {_SIDE_FILE: None}
        self.rescaled_by = "AWQ" if self._first.uses_awq else None
        self.declares_cache_scales = self._first.cache is not None
        self.declares_fp8_cache = self._first.cache == "FP8"

    def is_auxiliary(self, name: str) -> bool:
        return name.endswith((".k_proj.k_bias", ".v_proj.v_bias"))

    def unlisted(self, modules: Collection[str]) -> list[str]:
        return [module for module in modules if self._first.scheme_of(module) and not self._first.may_exclude(module)]

    def config_faults(self, modules: Collection[str]) -> Iterator[str]:
        first, last = self._first, self._descriptions[-1]
        for each in self._descriptions:
            if names := list(filter(each.excludes, modules)):
                yield f"{each.file} excludes {counted(len(names), 'quantized module')}: {listed(names)}"
        if names := [module for module in modules if first.scheme_of(module) != last.scheme_of(module)]:
            yield f"{first.file} and {last.file} give different values of quant_algo to {listed(names)}"

    def input_scale_names(self, module: str) -> tuple[str, ...]:
        scheme = self._scheme_of(module)
        # A stack is a parameter and not a module, so its scales are named beside it.
        return (f"{module}.input_scale", f"{module}_input_scale") if scheme and scheme.static_inputs else ()

    def input_rounding(self, module: str) -> InputRounding | None:
        scheme = self._scheme_of(module)
        if scheme and scheme.static_inputs:
            stored = (self.tensors[name] for name in self.input_scale_names(module) if name in self.tensors)
            scales = (ActivationScale(tensor, "input", module, qmax=input_qmax(scheme)) for tensor in stored)
            return InputRounding(scheme, next(scales, None))
        return InputRounding(_DYNAMIC_INPUTS[scheme]) if scheme in _DYNAMIC_INPUTS else None

    def weight(self, codes: Tensor) -> Quantized | None:
        name, module = codes.name, module_name(codes.name)
        if not (is_fp8(codes) or codes.dtype == "U8") or len(codes.shape) < 2 or not name.endswith(("weight", "_proj")):
            return None
        if (scheme := self._scheme_of(module)) is None:
            raise Fault(f"{name} is quantized, but {self._first.file} gives it no quant_algo")
        is_stack = len(codes.shape) == 3 and name == module
        stem = f"{name}_weight" if is_stack else name
        tensors: dict[Role, Tensor] = {
            "codes": codes,
            "scales": companion(self.tensors, codes, f"{stem}_scale", f"{stem}_scale_inv"),
        }
        if scheme.has_global_scale:
            tensors["global_scale"] = companion(self.tensors, codes, f"{stem}_scale_2")
        encoding = Encoding(scheme, global_scale_divides=False)
        if is_stack:
            return self._stack(encoding, Module(module, tensors))
        if scheme in (FP8_ROW, FP8_BLOCK):  # stored as [N], and as [N/128, 1, K/128, 1]
            tensors["scales"] = reshaped(tensors["scales"], *scales_shape(scheme, codes.shape))
        if column_scales := self.tensors.get(f"{module}.pre_quant_scale"):
            tensors["column_scales"] = column_scales
            encoding = encoding._replace(irregular=True)
        return assemble(name, self.dtype, encoding, Module(module, tensors))

    def _stack(self, encoding: Encoding, module: Module) -> Quantized:
        """ModelOpt keeps the stacks of Llama 4 and gpt-oss whole, as [experts, inputs, outputs]."""
        scheme = encoding.scheme
        if scheme not in (FP8_STATIC, NVFP4_W4A4, NVFP4):
            raise Unsupported(f"stacked experts in {scheme.name}, such as {module.name}")
        return assemble_stack_inputs_first(self.dtype, encoding._replace(packing=Packing(inputs_first=True)), module)

    def _scheme_of(self, module: str) -> Scheme | None:
        scheme = self._first.scheme_of(module)
        return NVFP4 if scheme == NVFP4_W4A4 and self._first.weight_only else scheme


def _scheme(layer: dict[str, Any]) -> Scheme:
    algorithm, group_size = layer["quant_algo"], layer.get("group_size")
    if (scheme := _SCHEMES.get(str(algorithm).upper())) is None:
        raise Unsupported(f"{algorithm} weights")
    if group_size and scheme.block[1] and group_size != scheme.block[1]:
        raise Unsupported(f"{algorithm} weights in groups of {group_size}")
    return scheme


def _cache_algorithm(section: dict[str, Any]) -> str | None:
    match section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo"):
        case {"type": "float", "num_bits": 8}:
            return "FP8"
        case declared if declared and str(declared).lower() not in ("none", "auto"):
            return str(declared).upper()
    return None


def _has_no_activations(section: dict[str, Any]) -> bool:
    """Some weight-only checkpoints say NVFP4 all the same, and only their `config_groups` tell."""
    groups = section.get("config_groups")
    if not (isinstance(groups, dict) and groups):
        return False
    return all(isinstance(group, dict) and not group.get("input_activations") for group in groups.values())


def _and_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
