"""How vLLM and SGLang build each architecture, as `python -m scripts.engine_sweep` learned it from their wheels.

In the tables' names `#` stands for a number, and the wrappers around a language model, such as `model.`, are left out.
"""

import re
from functools import cache
from pathlib import Path

import msgspec

FOLDER = Path(__file__).parent

_WRAPPERS = re.compile(r"^((model|language_model|language|llm|thinker|transformer|backbone|bert|roberta)\.)+")


class FusedSet(msgspec.Struct, omit_defaults=True):
    """Sibling linears that the engine concatenates."""

    name: str
    members: list[str]
    parents: list[str] = []  # if any, the members are joined only under a module of one of these names


class ModelRules(msgspec.Struct, omit_defaults=True):
    sets: list[FusedSet] = []  # beyond those in `families.FUSED_SETS`
    dense: list[str] = []  # linears, heads and whole towers that are built with no place for a scale
    unnamed: list[str] = []  # linears that always get the config's first scheme, since they are built without a name
    renamed: dict[str, str] = {}  # from part of a name on disk to the engine's, in the order that they apply
    traits: list[str] = []  # what else the loader does; `support.py` says what follows from each


class EngineTable(msgspec.Struct):
    version: str
    floors: dict[str, int]  # for each scheme in compressed-tensors, the least compute capability: 75 is SM 7.5
    drafts: dict[str, list[str]]  # by architecture or model type, other names for a multi-token prediction layer
    architectures: dict[str, ModelRules]


@cache
def engine_table(engine: str) -> EngineTable:
    return msgspec.json.decode((FOLDER / f"{engine.lower()}.json").read_bytes(), type=EngineTable)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
