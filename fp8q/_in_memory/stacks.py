"""Stacked experts, as transformers holds them in memory, for a release that stores each expert apart."""

from collections.abc import Mapping

from torch import Tensor

from fp8q._checkpoint.config import Config
from fp8q._errors import UsageError
from fp8q._in_memory.layout import Expected
from fp8q._in_memory.weights import Pair
from fp8q._planning.model.experts import find_split, projection_names, stack_layer
from fp8q._planning.model.families import StackForm


class Unstacker:
    """Cuts the stacks of one pass into the release's weights."""

    def __init__(self, expected: Mapping[str, Expected], config: Config) -> None:
        self._expected = expected
        self._forms = list(split.forms) if (split := find_split(config)) else [StackForm()]
        self._undecided: list[Pair] = []

    def takes(self, name: str) -> bool:
        """Whether this is the name of a stack whose experts the release has."""
        first = f"{stack_layer(name)}.0.down_proj.weight"
        return first in self._expected and any(projection_names(name, form) for form in self._forms)

    def split(self, name: str, stack: Tensor) -> list[Pair]:
        """A family may hold its matrices either way round. Square ones then wait for a stack that shows which."""
        forms = [form for form in self._forms if self._fits(name, stack, form)]
        if not forms:
            raise UsageError(
                f"{name} has the shape {list(stack.shape)}, which does not fit the release's experts in "
                f"{stack_layer(name)}. Pass a model of the release's architecture."
            )
        if len(forms) > 1:
            self._undecided.append((name, stack.clone()))
            return []
        self._forms, waiting, self._undecided = forms, self._undecided, []
        return [pair for each in (*waiting, (name, stack)) for pair in _experts(*each, forms[0])]

    def _fits(self, name: str, stack: Tensor, form: StackForm) -> bool:
        projections = projection_names(name, form)
        first = projections and self._expected.get(f"{stack_layer(name)}.0.{projections[0]}.weight")
        if not first or stack.dim() != 3:
            return False
        rows, columns = first.weight.shape
        sides = (rows * len(projections), columns)
        return stack.shape[1:] == (sides[::-1] if form.inputs_first else sides)


def _experts(name: str, stack: Tensor, form: StackForm) -> list[Pair]:
    layer, projections = stack_layer(name), projection_names(name, form)
    matrices = stack.mT if form.inputs_first else stack
    return [
        (f"{layer}.{expert}.{projection}.weight", rows)
        for expert, matrix in enumerate(matrices)
        for projection, rows in zip(projections, matrix.chunk(len(projections)), strict=True)
    ]
