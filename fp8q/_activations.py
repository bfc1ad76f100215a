"""How an engine rounds a model's activations, and the scales that a checkpoint stores for that."""

from typing import Literal, NamedTuple

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import E4M3
from fp8q._schemes import Scheme


class ActivationScale(NamedTuple):
    """A stored scale for a linear's input, or for the keys or values that an attention module caches."""

    tensor: Tensor
    of: Literal["input", "keys", "values"]
    module: str
    divides: bool = False  # it holds qmax / amax, and not amax / qmax
    qmax: float = E4M3.qmax
    origin: "ActivationScale | None" = None  # in a plan: the source's scale that it is taken from, if not measured


class InputRounding(NamedTuple):
    """How a linear's input is rounded. The scheme's rows are tokens."""

    scheme: Scheme
    scale: ActivationScale | None = None  # the scale for the whole input; None if the engine computes every scale
    symmetric: bool = True


def input_qmax(scheme: Scheme) -> float:
    """The largest input that the scheme holds under a stored scale of 1."""
    return scheme.codes.qmax * (scheme.scales.qmax if scheme.has_global_scale else 1)
