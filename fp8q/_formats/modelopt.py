"""The format of NVIDIA's ModelOpt, which vLLM, SGLang and TensorRT-LLM read. Every scale multiplies."""

import fnmatch
import re
from collections.abc import Collection, Iterator
from typing import Any

from fp8q._activations import ActivationScale, InputRounding, input_qmax
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, DType
from fp8q._formats.assembly import assemble, companion, is_fp8, reshaped
from fp8q._formats.format import Fault, Format, Layout, Reader, Unsupported, codes_tensor, scales_shape, strings
from fp8q._formats.model_types import NUMBER, loader_rules
from fp8q._schemes import FP8_BLOCK, FP8_ROW, FP8_STATIC, MXFP8, NVFP4, NVFP4_W4A4, WHOLE, Scheme
from fp8q._text import counted, listed
from fp8q._weights import Encoding, Module, Quantized, Role, module_name

_SIDE_FILE = "hf_quant_config.json"
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}  # engines know the side file by this. It is the layout's version.
_WRITTEN = {FP8_STATIC.name: "FP8", NVFP4_W4A4.name: "NVFP4", NVFP4.name: "W4A16_NVFP4"}
_SCHEMES = {
    "FP8": FP8_STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_ROW,
    "FP8_PB_WO": FP8_BLOCK,
    "FP8_BLOCK_SCALES": FP8_BLOCK,
    "MXFP8": MXFP8,
    "NVFP4": NVFP4_W4A4,
    "NVFP4_AWQ": NVFP4_W4A4,
    "W4A16_NVFP4": NVFP4,
}
_MIXED = "MIXED_PRECISION"
_FP8_CACHE = {"num_bits": 8, "type": "float", "dynamic": False}


class ModelOpt(Format):
    name = "modelopt"
    schemes = tuple(_WRITTEN)
    needs_config = True
    mixes_schemes = False
    converts_head = True

    def encoding(self, scheme: Scheme) -> Encoding:
        return Encoding(scheme, global_scale_divides=False)

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        scheme = encoding.scheme
        grid = () if scheme.block == (WHOLE, WHOLE) else scales_shape(scheme, shape)
        tensors: dict[Role, Tensor] = {
            "codes": codes_tensor(weight_name, encoding, shape),
            "scales": Tensor(f"{weight_name}_scale", scheme.scales.container, grid),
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
        scheme = next(iter(layout.quantized))
        return {
            "quant_method": self.name,
            "quant_algo": _WRITTEN[scheme.name],
            **({"group_size": scheme.block[1]} if scheme.has_global_scale else {}),
            "ignore": _exclusions(layout),
            **({"kv_cache_scheme": _FP8_CACHE} if layout.cache_scales else {}),
            "producer": _PRODUCER,
        }

    def side_files(self, quantization_config: dict[str, Any]) -> dict[str, dict[str, Any]]:
        declared = quantization_config
        quantization = {key: declared[key] for key in ("quant_algo", "group_size") if key in declared}
        quantization["kv_cache_quant_algo"] = "FP8" if "kv_cache_scheme" in declared else None
        quantization["exclude_modules"] = declared["ignore"]
        return {_SIDE_FILE: {"producer": _PRODUCER, "quantization": quantization}}

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        declared = checkpoint.config.quantization or {}
        if not str(declared.get("quant_method", self.name)).startswith(self.name):
            return None
        for document in (declared, checkpoint.side_document(_SIDE_FILE)):
            section = document.get("quantization", document)
            if isinstance(section, dict) and "quant_algo" in section:
                return _Reader(checkpoint, section, self)
        return None


def _exclusions(layout: Layout) -> list[str]:
    """Globs. vLLM also reads each as a substring, so a star keeps `mlp.gate` from covering `mlp.gate_up_proj`."""
    quantized = "\n".join(layout.quantized_but())
    globs = (name.replace(NUMBER, "*") for name in layout.dense)
    return [f"{glob[:-1]}*{glob[-1]}" if glob in quantized else glob for glob in globs]


def _scheme(algorithm: Any) -> Scheme:
    if (scheme := _SCHEMES.get(str(algorithm).upper())) is None:
        raise Unsupported(f"{algorithm} weights")
    return scheme


class _Reader(Reader):
    def __init__(self, checkpoint: Checkpoint, declared: dict[str, Any], format: ModelOpt) -> None:
        super().__init__(checkpoint)
        self.side_files = {_SIDE_FILE: None}
        self._format, self._loader = format, loader_rules(checkpoint.config)
        algorithm, layers = declared["quant_algo"], declared.get("quantized_layers")
        self._is_mixed = str(algorithm).upper() == _MIXED
        algorithms = {"": algorithm} if algorithm else {}  # by module; the empty name is the whole model's
        if self._is_mixed:
            layers = layers if isinstance(layers, dict) else {}
            algorithms = {name: each.get("quant_algo") for name, each in layers.items() if isinstance(each, dict)}
        self._schemes = {name: _scheme(each) for name, each in algorithms.items()}
        if any("AWQ" in str(each).upper() for each in algorithms.values()):
            self.rescaled_by = "AWQ"
        if _has_no_activations(declared):
            self._schemes = {name: NVFP4 if each == NVFP4_W4A4 else each for name, each in self._schemes.items()}
        self._excluded = strings(declared.get("ignore", declared.get("exclude_modules")))
        self._is_excluded = re.compile("|".join(map(fnmatch.translate, self._excluded or [""]))).match
        # Engines use a scale of 1 where there is none, and ModelOpt leaves such scales out.
        declares_cache = bool(declared.get("kv_cache_scheme") or declared.get("kv_cache_quant_algo"))
        self.declares_cache_scales = declares_cache and "k_scale" in checkpoint.leaves

    def _scheme_of(self, module: str) -> Scheme | None:
        """A mixed model may list a layer's experts under one name."""
        for name in self._loader.names(module) if self._is_mixed else [""]:
            while name and name not in self._schemes:
                name = name.rpartition(".")[0]
            if name in self._schemes:
                return self._schemes[name]
        return None

    def is_auxiliary(self, name: str) -> bool:
        return name.endswith((".k_proj.k_bias", ".v_proj.v_bias"))

    def unlisted(self, modules: Collection[str]) -> list[str]:
        """By the most lenient loader's rule: an entry is a glob, or any part of the name."""

        def is_listed(name: str) -> bool:
            return bool(self._is_excluded(name)) or any(entry in name for entry in self._excluded)

        if self._is_mixed or not self._schemes:
            return []
        # Older versions listed nothing, and left it to loaders to skip the head.
        modules = [module for module in modules if self._excluded or not module.endswith("lm_head")]
        return [module for module in modules if not any(map(is_listed, self._loader.names(module)))]

    def config_faults(self, modules: Collection[str]) -> Iterator[str]:
        if names := [module for module in modules if self._is_excluded(module)]:
            yield f"the list of excluded modules covers {counted(len(names), 'quantized module')}: {listed(names)}"

    def input_scale_names(self, module: str) -> tuple[str, ...]:
        scheme = self._scheme_of(module)
        return (f"{module}.input_scale",) if scheme and scheme.static_inputs else ()

    def input_rounding(self, module: str) -> InputRounding | None:
        scheme = self._scheme_of(module)
        if scheme is None or not scheme.static_inputs:
            return InputRounding(scheme) if scheme and scheme in (FP8_ROW, MXFP8) else None
        tensor = self.tensors.get(f"{module}.input_scale")
        return InputRounding(scheme, tensor and ActivationScale(tensor, "input", module, qmax=input_qmax(scheme)))

    def weight(self, codes: Tensor) -> Quantized | None:
        name, module = codes.name, module_name(codes.name)
        if not (is_fp8(codes) or codes.dtype == "U8") or len(codes.shape) < 2 or not name.endswith(("weight", "_proj")):
            return None
        if (scheme := self._scheme_of(module)) is None:
            raise Fault(f"{name} is quantized, but the config gives it no quant_algo")
        if len(codes.shape) > 2 and scheme != FP8_STATIC:
            raise Unsupported(f"stacked experts in {scheme.name}, such as {name}")
        stem = name if name != module else f"{name}_weight"  # a stack has no module of its own
        scales = companion(self.tensors, codes, f"{stem}_scale", f"{stem}_scale_inv")
        if scheme in (FP8_ROW, FP8_BLOCK):  # stored as [N], and as [N/128, 1, K/128, 1]
            scales = reshaped(scales, *scales_shape(scheme, codes.shape))
        tensors: dict[Role, Tensor] = {"codes": codes, "scales": scales}
        if scheme.has_global_scale:
            tensors["global_scale"] = companion(self.tensors, codes, f"{stem}_scale_2")
        if column_scales := self.tensors.get(f"{module}.pre_quant_scale"):
            tensors["column_scales"] = column_scales
        encoding = self._format.encoding(scheme)._replace(irregular=column_scales is not None)
        return assemble(name, self.dtype, encoding, Module(module, tensors))


def _has_no_activations(declared: dict[str, Any]) -> bool:
    """Some weight-only checkpoints say NVFP4 all the same, and only their `config_groups` tell."""
    groups = declared.get("config_groups")
    if not (isinstance(groups, dict) and groups):
        return False
    return all(isinstance(group, dict) and not group.get("input_activations") for group in groups.values())
