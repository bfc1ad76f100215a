"""One decision for each weight: what the built-in rules make of it, and the scheme that it has or gets."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from fp8q._checkpoint.config import Config
from fp8q._dtypes import FLOATS, DType
from fp8q._formats.model_types import loader_rules
from fp8q._formats.reading import Model
from fp8q._planning.model import selection
from fp8q._planning.model.experts import expert_layer, find_forms, find_split, find_stacks, restack, stack_layer
from fp8q._planning.model.families import StackForm
from fp8q._planning.model.names import fused_name
from fp8q._planning.model.selection import Keep, Selector
from fp8q._schemes import Scheme
from fp8q._weights import Quantized, Weight


class Rank(IntEnum):
    """What settled a decision. In a fused set, the member of the highest rank decides for all."""

    DEFAULT = 0
    BUILT_IN = 1  # a reason to keep it
    FIRST_RULE = 2  # each later --rule is one higher
    UNSAFE = 2**30  # loaders would misread it
    SKIP = 2**31


@dataclass(slots=True)
class Decision:
    weight: Weight
    keep: Keep | None  # what the built-in rules say
    stack: bool
    inputs_first: bool  # its matrices are [inputs, outputs]
    experts: str | None  # for routed experts, stacked or not, the module that holds all of their layer's
    form: StackForm | None = None  # for a stack that engines can read quantized
    scheme: Scheme | None = None
    reason: str | None = None
    rank: int = Rank.DEFAULT
    rule: str | None = None  # the glob of the --rule that selected it
    joined: str | None = None  # its fused set, as the engines' tables for this architecture have it
    # Stored, since many passes over 100,000 decisions ask for them.
    is_matrix: bool = field(init=False)  # it could be quantized, given a --rule
    routed: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_matrix = self.keep is None or self.keep.matrix
        self.routed = self.experts is not None

    @property
    def sides(self) -> tuple[int, int]:
        """Outputs and inputs."""
        rows, columns = self.weight.shape[-2:]
        return (columns, rows) if self.inputs_first else (rows, columns)

    @property
    def set_name(self) -> str:
        """Weights that share this name share a scheme: a fused set, or all the routed experts of a layer."""
        return self.experts or self.joined or fused_name(self.weight.name)

    def settle(self, scheme: Scheme | None, reason: str | None, rank: int) -> None:
        self.scheme, self.reason, self.rank = scheme, reason, rank


def survey(weights: list[Weight], config: Config) -> list[Decision]:
    """What the built-in rules make of each weight, with the scheme that it has now."""
    stacks = find_stacks(weights)
    forms = find_forms(stacks, find_split(config))
    layers = [stack_layer(weight.name) if weight.name in stacks else expert_layer(weight.name) for weight in weights]
    keeps: list[Keep | None] = []
    for towers in (False, True):  # towers are quantized only in a model that has nothing else
        keeps = list(_keeps(Selector(config, loader_rules(config), towers), weights, layers, stacks))
        if None in keeps or selection.CONV1D in keeps:
            break
    return [
        Decision(
            weight=weight,
            keep=keep,
            stack=weight.name in stacks,
            inputs_first=stacks.get(weight.name, keep is selection.CONV1D),
            experts=layer,
            form=forms.get(weight.name),
            scheme=weight.encoding.scheme if isinstance(weight, Quantized) else None,
        )
        for weight, keep, layer in zip(weights, keeps, layers, strict=True)
    ]


def survey_restacked(model: Model) -> list[Decision]:
    """The survey of a model's weights, with split experts joined into the stacks that they came from."""
    config = model.checkpoint.config
    return survey(restack(model.weights, config), config)


def _keeps(
    selector: Selector, weights: list[Weight], layers: list[str | None], stacks: Container[str]
) -> Iterator[Keep | None]:
    """Why each weight is kept, or None. A layer's experts differ only in their numbers, so one is judged for all."""
    judged: dict[tuple[object, ...], Keep | None] = {}
    for weight, layer in zip(weights, layers, strict=True):
        if layer is None or weight.name in stacks:
            yield selector.keep(weight, weight.name in stacks)
            continue
        kind = layer, weight.name[len(layer) + 1 :].partition(".")[2], weight.dtype, weight.shape
        if kind not in judged:
            judged[kind] = selector.keep(weight)
        yield judged[kind]


def group_sets(decisions: list[Decision]) -> list[list[Decision]]:
    """The weight matrices, in lists that must each have one scheme."""
    sets = defaultdict(list)
    for decision in decisions:
        if decision.is_matrix:
            sets[decision.set_name].append(decision)
    return list(sets.values())


def leading_scheme(decisions: list[Decision]) -> Scheme | None:
    """The routed experts' scheme, or else the commonest. transformers decodes what it merges with a config's first."""
    if routed := next((decision.scheme for decision in decisions if decision.scheme and decision.routed), None):
        return routed
    counts = Counter(decision.scheme for decision in decisions if decision.scheme)
    return max(counts, key=counts.__getitem__, default=None)


def model_dtype(decisions: list[Decision], config: Config) -> DType:
    """The config's dtype, or else the commonest among the weights that are quantized."""
    return config.dtype or FLOATS[Counter(d.weight.dtype for d in decisions if d.scheme).most_common(1)[0][0]]
