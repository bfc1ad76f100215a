"""How an engine rounds a model's activations, and the scales that a checkpoint stores for that."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import E4M3, F32
from fp8q._schemes import Scheme

Activation = Literal["input", "keys", "values"]

_KEY_WEIGHTS = (".k_proj.weight", ".qkv_proj.weight")
# Every name that tools have given a cache scale, under its attention module.
_CACHE_SCALE_NAMES: dict[Activation, tuple[str, ...]] = {
    "keys": ("k_scale", "k_proj.k_scale", "qkv_proj.k_scale", "k_proj.output_scale", "kv_scale"),
    "values": ("v_scale", "v_proj.v_scale", "qkv_proj.v_scale", "v_proj.output_scale", "kv_scale"),
}


class ActivationScale(NamedTuple):
    """A stored scale for a linear's input, or for the keys or values that an attention module caches."""

    tensor: Tensor
    of: Activation
    module: str
    divides: bool = False  # it holds qmax / amax, and not amax / qmax
    qmax: float = E4M3.qmax
    origin: "ActivationScale | None" = None  # in a plan: the source's scale that it is taken from, if not measured

    def taken_from(self, origin: "ActivationScale | None") -> "ActivationScale":
        """This scale with the origin's value, in a dtype that holds it. With no origin, it is left to be measured."""
        if origin is None:
            return self
        dtype = self.tensor.dtype if self.tensor.dtype == origin.tensor.dtype else F32.name
        return self._replace(tensor=self.tensor.with_dtype(dtype), origin=origin)


class InputRounding(NamedTuple):
    """How a linear's input is rounded. The scheme's rows are tokens."""

    scheme: Scheme
    scale: ActivationScale | None = None  # the scale for the whole input; None if the engine computes every scale
    symmetric: bool = True


def input_qmax(scheme: Scheme) -> float:
    """The largest input that the scheme holds under a stored scale of 1."""
    return scheme.codes.qmax * (scheme.scales.qmax if scheme.has_global_scale else 1)


def key_weights(weights: Iterable[str]) -> dict[str, str]:
    """For each attention module among these weights' names, the weight that makes its keys."""
    return {name.rsplit(".", 2)[0]: name for name in weights if name.endswith(_KEY_WEIGHTS)}


def stored_cache_scales(tensors: Mapping[str, Tensor], attention: str) -> tuple[ActivationScale, ...]:
    """An attention module's scales for its keys and for its values, as far as a checkpoint has them."""
    scales = []
    for of, leaves in _CACHE_SCALE_NAMES.items():
        if found := [tensors[name] for leaf in leaves if (name := f"{attention}.{leaf}") in tensors]:
            scales.append(ActivationScale(found[0], of, attention))
    return tuple(scales)
