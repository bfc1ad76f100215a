"""The tensor-parallel sizes at which an engine can cut a quantized model."""

from collections.abc import Iterable
from typing import NamedTuple

from fp8q._checkpoint.config import Config
from fp8q._formats.format import Format
from fp8q._formats.registry import COMFYUI_FORMAT
from fp8q._planning.model import families
from fp8q._schemes import WHOLE
from fp8q._weights import Quantized, module_name

SIZES = (1, 2, 4, 8)

_CUT_ANYWHERE = ((1, WHOLE), (WHOLE, WHOLE))  # blocks whose scale each slice gets a copy of


class _Cut(NamedTuple):
    side: int  # the length of the side that is cut
    block: int  # a block's length along that side
    most: int  # slices; further ranks get copies

    def keeps_blocks_whole(self, size: int) -> bool:
        slices = min(size, self.most)
        return self.block <= 1 or slices == 1 or self.side % (slices * self.block) == 0


def unquantized_sizes(config: Config) -> list[int]:
    """The sizes that divide the attention heads, and that divide or replicate the key-value heads evenly."""
    heads = config.number("num_attention_heads", "n_head", "num_heads")
    if heads is None:
        return list(SIZES)
    shared = config.number("num_key_value_heads") or heads
    return [n for n in SIZES if heads % n == 0 and (shared % n == 0 or n % shared == 0)]


def sizes(weights: Iterable[Quantized], config: Config, format: Format | None) -> list[int]:
    """The sizes at which no slice cuts through a block."""
    if format is COMFYUI_FORMAT:  # it runs a model on one GPU
        return []
    if format and format.only_experts_of:  # its loaders pad each slice to whole blocks
        return unquantized_sizes(config)
    blocked = (weight for weight in weights if weight.encoding.scheme.block not in _CUT_ANYWHERE)
    cases = {(module_name(w.name).rpartition(".")[2], w.shape, w.transposed, w.encoding.scheme): w for w in blocked}
    cuts = [cut for (leaf, *_), weight in cases.items() for cut in _cuts(leaf, weight, config)]
    return [size for size in unquantized_sizes(config) if all(cut.keeps_blocks_whole(size) for cut in cuts)]


def _cuts(leaf: str, weight: Quantized, config: Config) -> list[_Cut]:
    """One for each projection in a weight."""
    scheme, most = weight.encoding.scheme, max(SIZES)
    rows, columns = weight.shape[-2:]
    outputs, inputs = (columns, rows) if weight.transposed != scheme.transposed else (rows, columns)
    block_rows, block_cols = scheme.block[::-1] if scheme.transposed else scheme.block
    heads, shared = config.number("num_attention_heads"), config.number("num_key_value_heads")
    if leaf in families.REPLICATED:
        return []
    if leaf in families.CUT_ALONG_INPUTS:
        return [_Cut(inputs, block_cols, most)]
    if leaf == "qkv_proj" and heads and shared:
        head = outputs // (heads + 2 * shared)
        return [_Cut(head * heads, block_rows, most), _Cut(head * shared, block_rows, shared)]
    if leaf in ("k_proj", "v_proj"):
        return [_Cut(outputs, block_rows, shared or most)]
    return [_Cut(outputs // families.JOINED.get(leaf, 1), block_rows, most)]
