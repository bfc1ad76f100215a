"""What transformers does to each model type's linears as it loads them.

`scripts/sweep_model_types.py --learn` writes the table. In its names, `#` stands for a number.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from fp8q._checkpoint.config import Config

TABLE = Path(__file__).with_name("model_types.json")
NUMBER = "#"

# These store some layers as Conv1D, [inputs, outputs]. Elsewhere the same names are true linears.
CONV1D_TYPES = frozenset({"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"})
CONV1D_LEAVES = ("c_attn", "q_attn", "c_proj", "c_fc")

_INTEGER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
# Older files wrap a CLIP or SigLIP tower in one more module than today's classes do.
_WRAPPER = re.compile(r"(?<=_tower\.)(vision|text)_model\.")


@dataclass
class LoaderRules:
    # From the end of a name on disk, or of its part up to the first number, to what stands there in memory.
    renamed: dict[str, list[str]] = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)  # linears with no tensor on disk, such as tied heads
    fragile: list[str] = field(default_factory=list)  # look like linears, but would lose their scales on the way
    not_fp8: list[str] = field(default_factory=list)  # linears that the fp8 dialect's GPU path leaves unconverted
    converted: list[str] = field(default_factory=list)  # weights that are split, merged or permuted
    needs_weights: bool = False  # its generating classes read a linear's `weight` as they load, so none may be packed
    unbuilt: bool = False  # transformers has the type, but the sweep could not build it to learn the rest

    def names(self, module: str) -> list[str]:
        """A module's name on disk, then the other names that it may have in memory."""
        if not module.endswith(self._leaves):
            return [module]
        spellings = dict.fromkeys([module, _WRAPPER.sub("", module)])
        return list(dict.fromkeys([module, *chain.from_iterable(map(self._renamings, spellings))]))

    @cached_property
    def _leaves(self) -> tuple[str, ...]:
        """A name that has none of these endings is not renamed. A rule that ends in a number may match anywhere."""
        return tuple({"" if old.endswith(NUMBER) else old.rpartition(".")[2] for old in self.renamed})

    def _renamings(self, module: str) -> list[str]:
        stem, number, tail = split_at_number(module)
        spellings = [(module, "")]  # the text that a rule may end, and what follows it
        if number:
            spellings += [(stem + NUMBER + tail, ""), (stem + NUMBER, tail)]
        for text, rest in spellings:
            if old := next((suffix for suffix in suffixes(text) if suffix in self.renamed), None):
                # A file can hold the new names already.
                news = [new for new in self.renamed[old] if not (new.endswith(old) and text.endswith(new))]
                return [text.removesuffix(old) + new.replace(NUMBER, number) + rest for new in news]
        return [module]


@cache
def table() -> dict[str, dict[str, Any]]:
    return json.loads(TABLE.read_bytes())


def is_known(config: Config) -> bool:
    return has_model_type(config) and not table()[str(config.model_type)].get("unbuilt")


def has_model_type(config: Config) -> bool:
    """Whether transformers has a class for this model."""
    return config.model_type in table()


def loader_rules(config: Config) -> LoaderRules:
    """The rows of a model's type and of its parts' types, as one."""
    merged = LoaderRules()
    for model_type in sorted(config.model_types, key=lambda name: (name == config.model_type, name)):
        row = LoaderRules(**table().get(model_type, {}))
        merged.renamed |= row.renamed
        merged.unseen += row.unseen
        merged.fragile += row.fragile
        merged.not_fp8 += row.not_fp8
        merged.converted += row.converted
        merged.needs_weights |= row.needs_weights
    return merged


def suffixes(name: str) -> Iterator[str]:
    """The name, then each shorter run of segments that ends it."""
    while name:
        yield name
        name = name.partition(".")[2]


def split_at_number(name: str) -> tuple[str, str, str]:
    """`a.3.b` as `a.`, `3` and `.b`."""
    match = _INTEGER.search(name)
    return (name[: match.start()], match[0], name[match.end() :]) if match else (name, "", "")


def ends_like(module: str, patterns: list[str]) -> bool:
    return bool(patterns) and any(suffix in patterns for suffix in suffixes(_INTEGER.sub(NUMBER, module)))
