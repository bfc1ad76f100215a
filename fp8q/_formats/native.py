"""fp8q's own format: every scheme and shape, described in each shard's header.

Codes never carry the weight's own name, so no other loader can mistake them for it.
"""

import json
from collections.abc import Iterable
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from typing import Any

from fp8q._checkpoint import json_text
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._errors import CheckpointError
from fp8q._formats.assembly import assemble, companion
from fp8q._formats.format import Fault, Format, Layout, Reader, codes_tensor, scales_shape
from fp8q._schemes import SCHEMES, WHOLE, Scheme, find_scheme
from fp8q._weights import Encoding, Module, Quantized, Role, Weight, module_name

HEADER_KEY = "fp8q"

_VERSION = 1
_CODES = "_codes"


class Native(Format):
    name = "native"
    sole_reader = "fp8q.load"
    schemes = tuple(SCHEMES)
    holds_stacks = True

    def multiples(self, scheme: Scheme) -> tuple[int, int]:
        return 1, 1

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        scheme, each = encoding.scheme, shape[:-2] or (1,)
        if scheme.block == (WHOLE, WHOLE):
            grid = each
        else:
            grid = shape[:-1] if scheme.transposed else scales_shape(scheme, shape)
        tensors: dict[Role, Tensor] = {
            "codes": codes_tensor(weight_name + _CODES, encoding, shape),
            "scales": Tensor(f"{weight_name}_scale", scheme.scales.container, grid),
        }
        if scheme.has_global_scale:
            tensors["global_scale"] = Tensor(f"{weight_name}_global_scale", "F32", each)
        return Module(module_name(weight_name), tensors)

    def metadata(self, weights: Iterable[Weight]) -> dict[str, str]:
        entries = []
        for weight in weights:
            if isinstance(weight, Quantized):
                scheme = weight.encoding.scheme
                description = _description(scheme.name, scheme.block, weight.dtype, weight.shape, weight.transposed)
                entries.append(f"{encode_basestring_ascii(weight.name)}:{description}")
        text = f'{{"format_version":{_VERSION},"weights":{{{",".join(entries)}}}}}'
        return {HEADER_KEY: text} if entries else {}

    def quantization_config(self, layout: Layout) -> dict[str, Any]:
        """An unknown method, so that an engine stops instead of running with missing weights."""
        return {"quant_method": "fp8q"}

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        return _Reader(checkpoint) if any(HEADER_KEY in shard.metadata for shard in checkpoint.shards) else None


@lru_cache(maxsize=1024)
def _description(scheme: str, block: tuple[int, int], dtype: str, shape: tuple[int, ...], transposed: bool) -> str:
    """A weight's entry in the header, as JSON. Most of a model's weights share a few."""
    fields = {"scheme": scheme, "block": block, "dtype": dtype, "shape": shape, "transposed": transposed}
    return json.dumps(fields, separators=(",", ":"))


class _Reader(Reader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._described: dict[str, Any] = {}
        for shard in (shard for shard in checkpoint.shards if HEADER_KEY in shard.metadata):
            table = json_text.parse(shard.metadata[HEADER_KEY], f"{shard.name}: the header's {HEADER_KEY} entry")
            if table.get("format_version") != _VERSION or not isinstance(table.get("weights"), dict):
                raise CheckpointError(f"{shard.name}: damaged, or from a newer fp8q. Fetch it again, or upgrade fp8q.")
            self._described |= table["weights"]

    def weight(self, codes: Tensor) -> Quantized | None:
        name = codes.name.removesuffix(_CODES)
        if name == codes.name or name not in self._described:
            return None
        match self._described[name]:
            case {
                "scheme": str(kind),
                "block": [int(), int(block_cols)],
                "dtype": str(dtype),
                "shape": [*stack, int(rows), int(columns)],
                "transposed": bool(transposed),
            } if kind in SCHEMES and dtype in FLOATS and block_cols >= 0:
                scheme = find_scheme(kind, block_cols)
            case _:
                raise Fault(f"{codes.name} has no valid description in its shard's header")
        tensors: dict[Role, Tensor] = {"codes": codes, "scales": companion(self.tensors, codes, f"{name}_scale")}
        if scheme.has_global_scale:
            tensors["global_scale"] = companion(self.tensors, codes, f"{name}_global_scale")
        stored = (*stack, columns, rows) if transposed else (*stack, rows, columns)
        weight = assemble(name, dtype, Encoding(scheme), Module(module_name(name), tensors), stored[-1])
        if weight.shape != stored:
            raise Fault(f"{codes.name} has the shape {list(codes.shape)}, which is not what its header describes")
        weight.shape, weight.transposed = (*weight.shape[:-2], rows, columns), transposed
        return weight
