"""Which weights are linears worth quantizing, from names, shapes and the config alone.

The two mistakes are unequal. A linear left dense costs a few bytes, while a quantized non-linear loads without an
error and computes garbage. So when in doubt a weight is kept, with the reason.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from fp8q._checkpoint.config import Config
from fp8q._dtypes import FLOATS
from fp8q._formats.model_types import CONV1D_LEAVES, CONV1D_TYPES, LoaderRules, ends_like
from fp8q._planning.model import families
from fp8q._planning.model.names import layer_number, layer_pattern
from fp8q._weights import Weight, module_name

SMALLEST_SIDE = 64


class Keep(NamedTuple):
    reason: str
    matrix: bool = True  # it could be quantized, given a --rule
    linear: bool = False  # and loaders would read it right


NOT_FLOAT = Keep("not bf16, fp16 or fp32", matrix=False)
NOT_MATRIX = Keep("not a weight matrix", matrix=False)
PARAMETER = Keep("not a layer's weight")
TABLE = Keep("embedding, norm or convolution")
ROUTER = Keep("router")
OUTSIDE = Keep("outside the repeated layers")
HEAD = Keep("output head", linear=True)
TIED = Keep("tied to the embedding")
MTP = Keep("multi-token prediction", linear=True)
TOWER = Keep("vision or audio tower", linear=True)
CONV1D = Keep("Conv1D, which loaders do not quantize")
OWN_CLASS = Keep("not an nn.Linear")
READ_DIRECTLY = Keep("read directly by model code")
FRAGILE = Keep("split, merged or shared on load")
SMALL = Keep(f"a side under {SMALLEST_SIDE}", linear=True)


def _segments(*words: str) -> str:
    return rf"(^|\.)({'|'.join(words)})(\.|$)"


_LAYER_MARK = re.compile(_segments(r"\d+", *families.UNNUMBERED_LAYERS), re.ASCII)
_TABLE = re.compile("emb|norm|conv|codebook|relative_attention_bias")
_ROUTER = re.compile("router|" + _segments("gate", "shared_expert_gate"))
_HEAD = re.compile(_segments(r"(\w*_)?heads?", "embed_out"))
_MTP = re.compile(_segments(r"mtp\w*"))
_TOWER = re.compile("|".join((*families.TOWER_WORDS, _segments(*families.TOWER_SEGMENTS))))
_READ_DIRECTLY = re.compile(_segments(*families.READ_DIRECTLY))


class Selector:
    def __init__(self, config: Config, loader: LoaderRules, towers: bool = False) -> None:
        """`towers` selects vision and audio towers too, for a model that consists of nothing else."""
        self._towers = towers
        self._own_name = f"{config.model_type}_".replace("-", "_")
        self._tied = config.ties_head
        self._conv1d = not CONV1D_TYPES.isdisjoint(config.model_types)
        self._own_class = not families.NO_LINEAR_TYPES.isdisjoint(config.model_types)
        self._first_mtp = _first_mtp_layer(config)
        self._fragile = loader.fragile
        self._by_kind = cache(self._judge)

    def keep(self, weight: Weight, stack: bool = False) -> Keep | None:
        """Why this weight stays as it is, or None if it should be quantized."""
        keep = self._by_kind(layer_pattern(weight.name, "0"), weight.dtype, weight.shape, stack)
        if self._first_mtp and keep in (None, SMALL) and layer_number(weight.name) >= self._first_mtp:
            return MTP
        return keep

    def _judge(self, name: str, dtype: str, shape: tuple[int, ...], stack: bool) -> Keep | None:
        """The verdict for all the weights that differ from this one only in the numbers in their names."""
        if dtype not in FLOATS:
            return NOT_FLOAT
        if (len(shape) != 2 and not stack) or 0 in shape:
            return NOT_MATRIX
        if not (name.endswith(".weight") or stack):
            return PARAMETER
        return self._by_module(module_name(name)) or (SMALL if min(shape[-2:]) < SMALLEST_SIDE else None)

    def _by_module(self, module: str) -> Keep | None:
        keep = self._by_name(module.lower())
        if self._tied and module.endswith("lm_head"):
            return TIED
        return FRAGILE if (keep is None or keep.linear) and ends_like(module, self._fragile) else keep

    def _by_name(self, module: str) -> Keep | None:
        leaf = module.rpartition(".")[2]
        layer = _LAYER_MARK.search(module)
        if layer is None:
            if _HEAD.search(leaf):
                return HEAD
            return TABLE if _TABLE.search(leaf) else OUTSIDE
        # The prefix is left out so that "rembert." does not hide a whole model, except for lists: "embed_tokens.0".
        if _TABLE.search(module if leaf.isdigit() else module[layer.end() :]):
            return TABLE
        first, _, rest = module.partition(".")
        part = rest if self._own_name.startswith(f"{first}_") else module  # "vit." in vit_mae is no tower
        rules = (
            (ROUTER, _ROUTER.search(module)),
            (CONV1D, self._conv1d and leaf in CONV1D_LEAVES),
            (OWN_CLASS, self._own_class),
            (READ_DIRECTLY, _READ_DIRECTLY.search(module)),
            (HEAD, _HEAD.search(module)),
            (MTP, _MTP.search(module)),
            (TOWER, not self._towers and _TOWER.search(part)),
        )
        return next((keep for keep, applies in rules if applies), None)


def find_mtp(names: Iterable[str], config: Config) -> set[str]:
    """Those of these tensors that are for multi-token prediction."""
    first = _first_mtp_layer(config)
    return {name for name in names if _MTP.search(name) or (first and layer_number(name) >= first)}


def _first_mtp_layer(config: Config) -> int | None:
    """Some models number their multi-token prediction layers after the others."""
    return config.number("num_hidden_layers") if config.number(*families.MTP_KEYS) else None


def is_table_or_router(module: str) -> bool:
    """Whether a module's own name marks it as an embedding, a norm, a convolution or a router."""
    return bool(_TABLE.search(module.rpartition(".")[2]) or _ROUTER.search(module))
