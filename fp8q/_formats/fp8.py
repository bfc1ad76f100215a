"""The `fp8` dialect of DeepSeek's and Qwen's releases, and its `mxfp8` variant."""

import re
from collections.abc import Collection, Iterator
from math import prod
from typing import Any

from fp8q._activations import ActivationScale, InputRounding
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import BYTE_CODES, E4M3, E8M0, F32, FLOATS, INT8, DType
from fp8q._formats.assembly import assemble, companion, describe, is_fp8
from fp8q._formats.format import Fault, Format, Layout, Reader, Unsupported, codes_tensor, scales_shape, strings
from fp8q._formats.model_types import NUMBER, loader_rules, suffixes
from fp8q._formats.patterns import first_matches
from fp8q._formats.suffix_patterns import REGEX, Endings, as_pattern
from fp8q._schemes import FP8_ROW, FP8_TENSOR, MXFP4, MXFP8, WHOLE, Scheme, with_static_inputs
from fp8q._text import counted, listed
from fp8q._weights import Encoding, Module, Packing, Quantized, module_name

# Loaders prefer different keys for the same list.
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers")
_PIECE = re.compile(r"(.+)\.shard_\d+")  # of a large table, whose pieces share one scale
_PLAIN_NAME = re.compile(r"[\w.]+")
_GLOB_STAR = re.compile(r"(?<![.)\]])\*|(?<=\.)\*(?=\.)")  # a star that is not a pattern's quantifier


class Fp8(Format):
    name = "fp8"
    schemes = ("fp8-block", "mxfp8")
    repacked_schemes = ("fp8-tensor", "fp8-static")  # transformers cannot load these, but does in compressed-tensors
    needs_config = True
    mixes_schemes = False

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        scheme = encoding.scheme
        if scheme.block == FP8_TENSOR.block:
            scales = Tensor(f"{weight_name}_scale", F32.name, ())
        else:  # despite its name, this scale multiplies the codes too
            scales = Tensor(f"{weight_name}_scale_inv", scheme.scales.container, scales_shape(scheme, shape))
        codes = codes_tensor(weight_name, encoding, shape)
        return Module(module_name(weight_name), {"codes": codes, "scales": scales})

    def input_scale(self, module: str, scheme: Scheme, dtype: DType) -> ActivationScale:
        return ActivationScale(Tensor(f"{module}.input_scale", F32.name, ()), "input", module)

    def cache_scales(self, attention: str, dtype: DType) -> tuple[ActivationScale, ...]:
        keys, values = (Tensor(f"{attention}.{leaf}", F32.name, ()) for leaf in ("k_scale", "v_scale"))
        return ActivationScale(keys, "keys", attention), ActivationScale(values, "values", attention)

    def quantization_config(self, layout: Layout) -> dict[str, Any]:
        scheme = next(iter(layout.quantized))
        return {
            "quant_method": "mxfp8" if scheme == MXFP8 else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if scheme.static_inputs else "dynamic",
            **({} if scheme.block == FP8_TENSOR.block else {"weight_block_size": list(scheme.block)}),
            **({"scale_fmt": "ue8m0"} if layout.pow2 and scheme != MXFP8 else {}),
            **({"kv_cache_scheme": "static"} if layout.cache_scales else {}),  # as AutoFP8 says it; engines ignore it
            **dict.fromkeys(_SKIP_LISTS, _skip_list(layout)),
        }

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        declared = checkpoint.config.quantization or {}
        return _Reader(checkpoint, declared) if declared.get("quant_method") in ("fp8", "mxfp8") else None


def _skip_list(layout: Layout) -> list[str]:
    """The config's list of unquantized modules.

    transformers reads each entry both as a pattern and as an ending, so a plain `proj` would skip `q_proj` too.
    """
    quantized = layout.quantized_but()
    endings = Endings(quantized)

    def entry(name: str) -> str:
        if NUMBER in name:
            return f".*{as_pattern(name)}"
        return f"{name}$" if name in endings else name

    # In the bare model, as AutoModel builds it, the layers' names lack their first segment.
    prefixes = {name.partition(".")[0] for name in quantized}
    bare = [rest for first, _, rest in (name.partition(".") for name in layout.dense) if first in prefixes and rest]
    bare_entries = [f"{name}$" for name in bare if NUMBER not in name and f".{name}" not in endings]
    return [*map(entry, layout.dense), *layout.exact_dense, *bare_entries]


class _Reader(Reader):
    def __init__(self, checkpoint: Checkpoint, declared: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self._block = MXFP8.block if declared["quant_method"] == "mxfp8" else None
        match declared.get("weight_block_size"):
            case [int(block_rows), int(block_cols)] if min(block_rows, block_cols) > 0:
                self._block = (block_rows, block_cols)
        self._skipped = {module_name(name) for key in _SKIP_LISTS for name in strings(declared.get(key))}
        self._loader = loader_rules(checkpoint.config)
        self._static = declared.get("activation_scheme") == "static"
        self.declares_cache_scales = self.declares_fp8_cache = declared.get("kv_cache_scheme") == "static"
        self.declares_pow2_scales = declared.get("scale_fmt") == "ue8m0"
        self._heads = checkpoint.config.number("num_key_value_heads") or 1
        self._is_mimo = any(name.startswith("mimo_v2") for name in checkpoint.config.model_types)

    def unlisted(self, modules: Collection[str]) -> list[str]:
        """By the most lenient loader's rule: an entry covers any run of whole segments, or is a pattern."""
        names = {module: self._loader.names(module) for module in modules}
        names = {module: each for module, each in names.items() if not any(map(self._covered, each))}
        patterns = [_as_regex(entry) for entry in sorted(self._skipped) if not _PLAIN_NAME.fullmatch(entry)]
        matched = first_matches([patterns], [name for each in names.values() for name in each])
        return [module for module, each in names.items() if matched.keys().isdisjoint(each)]

    def input_scale_names(self, module: str) -> tuple[str, ...]:
        return (f"{module}.input_scale", f"{module}.activation_scale") if self._static else ()

    def input_rounding(self, module: str) -> InputRounding:
        if stored := [self.tensors[name] for name in self.input_scale_names(module) if name in self.tensors]:
            return InputRounding(FP8_TENSOR, ActivationScale(stored[0], "input", module))
        if self._block is None:
            return InputRounding(FP8_ROW)
        is_pow2 = self.declares_pow2_scales or self._block == MXFP8.block
        return InputRounding(describe(E4M3, (1, self._block[1]), E8M0 if is_pow2 else F32))

    def config_faults(self, modules: Collection[str]) -> Iterator[str]:
        """transformers skips a module if an entry is its ending, or matches its start up to a dot as a pattern."""
        endings = tuple(filter(_PLAIN_NAME.fullmatch, self._skipped))
        patterns = [entry + r"(\.|$)" for entry in sorted(self._skipped) if _as_regex(entry) == entry]
        matched = first_matches([patterns], modules)
        if names := [module for module in modules if module in matched or module.endswith(endings)]:
            yield f"the skip list in config.json covers {counted(len(names), 'quantized module')}: {listed(names)}"

    def _covered(self, name: str) -> bool:
        """Whether the skip list has an ending of this module's name, or of one of its parents'."""
        while name and self._skipped.isdisjoint(suffixes(name)) and f"model.{name}" not in self._skipped:
            name = name.rpartition(".")[0]
        return bool(name)

    def weight(self, codes: Tensor) -> Quantized | None:
        if codes.dtype not in BYTE_CODES or len(codes.shape) < 2:
            return None
        module = module_name(codes.name)
        names = [f"{codes.name}_scale_inv", f"{codes.name}_scale", f"{module}.scale", f"{codes.name}_weight_scale"]
        if not is_fp8(codes):
            return self._fp4_weight(codes, names)
        if (table := _PIECE.fullmatch(module)) and self.tensors.keys().isdisjoint(names):
            scales = companion(self.tensors, codes, f"{table[1]}.weight_scale")
            scheme = describe(BYTE_CODES[codes.dtype], (WHOLE, WHOLE), F32)
            return assemble(
                codes.name, self.dtype, Encoding(scheme), Module(module, {"codes": codes, "scales": scales})
            )
        scales = companion(self.tensors, codes, *names)
        if module in self._skipped:
            raise Fault(f"{codes.name} is quantized, but config.json lists it as not converted")
        block = self._block or ((WHOLE, WHOLE) if prod(scales.shape) in (1, prod(codes.shape[:-2])) else (1, WHOLE))
        scheme = describe(BYTE_CODES[codes.dtype], block, F32 if scales.dtype in FLOATS else E8M0)
        self._refuse_blocks_by_head(codes, scales, scheme)
        if self._static and len(codes.shape) == 2:
            scheme = with_static_inputs(scheme)
        return assemble(codes.name, self.dtype, Encoding(scheme), Module(module, {"codes": codes, "scales": scales}))

    def _fp4_weight(self, codes: Tensor, scale_names: list[str]) -> Quantized | None:
        """DeepSeek V4's routed experts are pairs of FP4 codes in I8, whatever the config's block size."""
        if self.tensors.keys().isdisjoint(scale_names) and ".experts." not in codes.name:
            return None
        scales = companion(self.tensors, codes, *scale_names)
        if scales.dtype in FLOATS:
            raise Unsupported(f"integer codes under float scales, as in {codes.name}")
        module = Module(module_name(codes.name), {"codes": codes, "scales": scales})
        return assemble(codes.name, self.dtype, Encoding(MXFP4, Packing(INT8.name)), module)

    def _refuse_blocks_by_head(self, codes: Tensor, scales: Tensor, scheme: Scheme) -> None:
        """MiMo cuts its fused qkv_proj into a chunk for each key-value head, and starts the blocks afresh in each."""
        if not codes.name.endswith(".qkv_proj.weight") or len(codes.shape) != 2 or scheme.block[0] <= 1:
            return
        rows, columns = codes.shape
        grid_rows, grid_columns = scheme.grid(rows // self._heads, columns)
        by_head = scales.shape == (grid_rows * self._heads, grid_columns)
        is_cut_short = self._heads > 1 and (rows // self._heads) % scheme.block[0] != 0
        if by_head and is_cut_short and (self._is_mimo or scales.shape != scheme.grid(rows, columns)):
            raise Unsupported(f"MiMo's blocks, which start afresh for each key-value head in {codes.name}")


def _as_regex(entry: str) -> str:
    """A skip list's entry as a regular expression. Tools write globs, and patterns with or without `re:`."""
    return entry.removeprefix(REGEX) if entry.startswith(REGEX) else _GLOB_STAR.sub(".*", entry)
