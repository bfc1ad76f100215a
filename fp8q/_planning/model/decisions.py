"""One decision for each weight: what the built-in rules make of it, and the scheme that it has or gets."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from enum import IntEnum
from itertools import groupby
from operator import attrgetter

import msgspec

from fp8q._checkpoint.config import Config
from fp8q._dtypes import FLOATS, DType
from fp8q._formats.model_types import loader_rules
from fp8q._formats.reading import Model
from fp8q._planning.model import selection
from fp8q._planning.model.experts import expert_place, find_forms, find_split, find_stacks, restack, stack_layer
from fp8q._planning.model.families import StackForm
from fp8q._planning.model.names import fused_name
from fp8q._planning.model.selection import Keep, Selector
from fp8q._schemes import Scheme
from fp8q._weights import Quantized, Weight, module_name


class Rank(IntEnum):
    """What settled a decision. In a fused set, the member of the highest rank decides for all."""

    DEFAULT = 0
    BUILT_IN = 1  # a reason to keep it
    FIRST_RULE = 2  # each later --rule is one higher
    UNSAFE = 2**30  # loaders would misread it
    SKIP = 2**31


class Decision(msgspec.Struct, gc=False):
    """Many passes go over 100,000 of these, so what they ask for is stored."""

    weight: Weight
    module: str  # its name, without ".weight"
    keep: Keep | None  # what the built-in rules say
    is_matrix: bool  # it could be quantized, given a --rule
    set_name: str  # weights that share it share a scheme: a fused set, or all the routed experts of a layer
    experts: str | None  # for routed experts, stacked or not, the module that holds all of their layer's
    routed: bool
    inputs_first: bool  # its matrices are [inputs, outputs]
    scheme: Scheme | None
    stack: bool = False
    form: StackForm | None = None  # for a stack that engines can read quantized
    reason: str | None = None
    rank: int = Rank.DEFAULT
    rule: str | None = None  # the glob of the --rule that selected it
    joined: str | None = None  # its fused set, as the engines' tables for this architecture have it

    @property
    def sides(self) -> tuple[int, int]:
        """Outputs and inputs."""
        rows, columns = self.weight.shape[-2:]
        return (columns, rows) if self.inputs_first else (rows, columns)

    def settle(self, scheme: Scheme | None, reason: str | None, rank: int) -> None:
        self.scheme, self.reason, self.rank = scheme, reason, rank


def survey(weights: list[Weight], config: Config) -> list[Decision]:
    """What the built-in rules make of each weight, with the scheme that it has now."""
    stacks = find_stacks(weights)
    forms = find_forms(stacks, find_split(config))
    for towers in (False, True):  # towers are quantized only in a model that has nothing else
        decisions = list(_decisions(weights, Selector(config, loader_rules(config), towers), stacks, forms))
        if any(decision.keep in (None, selection.CONV1D) for decision in decisions):
            break
    return decisions


def survey_restacked(model: Model) -> list[Decision]:
    """The survey of a model's weights, with split experts joined into the stacks that they came from."""
    config = model.checkpoint.config
    return survey(restack(model.weights, config), config)


def _decisions(
    weights: list[Weight], selector: Selector, stacks: Mapping[str, bool], forms: Mapping[str, StackForm]
) -> Iterator[Decision]:
    # A layer's experts differ only in their numbers, so one is judged for all.
    judged: dict[Hashable, tuple[str, Keep | None]] = {}
    for weight in weights:
        name = weight.name
        if name in stacks:
            decision = _decision(weight, stack_layer(name), selector.keep(weight, stack=True))
            decision.stack, decision.inputs_first, decision.form = True, stacks[name], forms.get(name)
            yield decision
        elif place := expert_place(name):
            kind = place, weight.dtype, weight.shape
            experts, keep = judged.get(kind) or judged.setdefault(kind, (place[0], selector.keep(weight)))
            yield _decision(weight, experts, keep)
        else:
            yield _decision(weight, None, selector.keep(weight))


def _decision(weight: Weight, experts: str | None, keep: Keep | None) -> Decision:
    module = module_name(weight.name)
    is_matrix = keep is None or keep.matrix
    set_name = experts or fused_name(weight.name)
    routed = experts is not None
    inputs_first = keep is selection.CONV1D
    scheme = weight.encoding.scheme if isinstance(weight, Quantized) else None
    return Decision(weight, module, keep, is_matrix, set_name, experts, routed, inputs_first, scheme)


def group_sets(decisions: list[Decision]) -> list[list[Decision]]:
    """The weight matrices, in lists that must each have one scheme."""
    sets = defaultdict(list)
    for decision in decisions:
        if decision.is_matrix:
            sets[decision.set_name].append(decision)
    return list(sets.values())


def group_schemes(decisions: Iterable[Decision]) -> dict[Scheme, list[Decision]]:
    """The quantized weights, by their scheme."""
    groups: dict[Scheme, list[Decision]] = {}
    for scheme, run in groupby(decisions, attrgetter("scheme")):  # a scheme is slow to hash, and quick to compare
        if scheme:
            groups.setdefault(scheme, []).extend(run)
    return groups


def leading_scheme(decisions: list[Decision]) -> Scheme | None:
    """The routed experts' scheme, or else the commonest. transformers decodes what it merges with a config's first."""
    if routed := next((decision.scheme for decision in decisions if decision.routed and decision.scheme), None):
        return routed
    groups = group_schemes(decisions)
    return max(groups, key=lambda scheme: len(groups[scheme]), default=None)


def model_dtype(decisions: list[Decision], config: Config) -> DType:
    """The config's dtype, or else the commonest among the weights that are quantized."""
    return config.dtype or FLOATS[Counter(d.weight.dtype for d in decisions if d.scheme).most_common(1)[0][0]]
