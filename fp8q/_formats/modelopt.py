"""The format of NVIDIA's ModelOpt, which vLLM, SGLang and TensorRT-LLM read. Every scale multiplies."""

import re
from collections.abc import Iterable
from typing import Any

from fp8q._activations import ActivationScale, input_qmax
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, DType
from fp8q._formats.format import Format, Layout, Reader, codes_tensor, scales_shape
from fp8q._formats.model_types import NUMBER
from fp8q._formats.modelopt_reader import ALGORITHMS, MIXED, SIDE_FILE, ModelOptReader, find_descriptions
from fp8q._schemes import FP8_BLOCK, FP8_ROW, FP8_STATIC, WHOLE, Scheme
from fp8q._weights import Encoding, Module, Role, module_name

# Engines recognise the side file by this name. The version is that of the layout which fp8q follows.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
_FP8_CACHE = {"num_bits": 8, "type": "float", "dynamic": False}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\..*")
# If a list names one of these, SGLang leaves it unquantized in every layer.
_MATCHED_BY_LEAF = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


class ModelOpt(Format):
    name = "modelopt"
    schemes = tuple(scheme.name for scheme in ALGORITHMS)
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
            algorithm = {"quant_algo": MIXED, "quantized_layers": layers}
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
        return {SIDE_FILE: {"producer": _PRODUCER, "quantization": section}}

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        descriptions = find_descriptions(checkpoint)
        return ModelOptReader(checkpoint, descriptions) if descriptions else None


def _scales_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    *experts, rows, columns = scales_shape(scheme, shape)
    by_block = {FP8_STATIC.block: (), FP8_ROW.block: (rows,), FP8_BLOCK.block: (rows, 1, columns, 1)}
    return (*experts, *by_block.get(scheme.block, (rows, columns)))


def _algorithm(scheme: Scheme) -> dict[str, Any]:
    group_size = scheme.block[1]
    return {"quant_algo": ALGORITHMS[scheme]} | ({} if group_size == WHOLE else {"group_size": group_size})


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
