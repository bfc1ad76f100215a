"""Matching a model's tensors with a release's. They may differ only where saving a model makes them differ."""

import re
from collections.abc import Collection, Iterable

from msgspec import structs

from fp8q._checkpoint.config import Config
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._planning.model.selection import find_mtp
from fp8q._weights import Weight

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embeddings)\.weight$")


def is_head(name: str) -> bool:
    return f".{name}".endswith(".lm_head.weight")


def is_rebuilt(name: str) -> bool:
    """Whether this is a buffer that a model's class computes, and that tools drop as they save it."""
    return name.endswith((".inv_freq", ".position_ids"))


def is_redundant(name: str, config: Config) -> bool:
    """Whether a model loads the same without this tensor."""
    return is_rebuilt(name) or (is_head(name) and config.may_tie_head)


def find_embedding(weights: Iterable[Weight]) -> Weight | None:
    """The table that a tied head shares, if only one can be meant."""
    tables = [weight for weight in weights if _EMBEDDING.search(weight.name)]
    return tables[0] if len(tables) == 1 else None


def aligned(weights: list[Weight], config: Config, names: Collection[str]) -> list[Weight]:
    """A source's weights, with a tied head or a redundant tensor only where it is among the release's `names`."""
    kept = [weight for weight in weights if weight.name in names or not is_redundant(weight.name, config)]
    has_head = any(is_head(weight.name) for weight in weights)
    if config.ties_head and not has_head and isinstance(embedding := find_embedding(weights), Tensor):
        kept += [structs.replace(embedding, name=name) for name in names if is_head(name)]
    return kept


def dropped_mtp(released: Iterable[str], given: Iterable[str], config: Config) -> set[str]:
    """The release's tensors for multi-token prediction, if none of them is given. transformers does not load them."""
    mtp = find_mtp(released, config)
    return mtp if mtp.isdisjoint(given) else set()


def mismatch(source: Weight, expected: Weight) -> str | None:
    """How a tensor differs from the release's, in words that follow its name. One float type can become another."""
    dtype, shape = source.dtype, source.shape
    if shape != expected.shape:
        return f"has the shape {list(shape)}, but {list(expected.shape)} in the release"
    if dtype != expected.dtype and not (dtype in FLOATS and expected.dtype in FLOATS):
        return f"is {dtype}, but {expected.dtype} in the release"
    return None
