"""The inputs that a running model multiplies its weight matrices with."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fp8q._inference.residency import Matrices
from fp8q._inference.streaming import StreamedModel

# The products that layers are made of, and where the inputs stand among their arguments. The weight comes next.
_INPUTS_AT = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
# These multiply each expert of a stack with its own run of the tokens.
_GROUPED = ("_grouped_mm", "grouped_mm_fallback")
_INPUTS_AT |= dict.fromkeys(_GROUPED, 0)


class MatmulHook(TorchFunctionMode):
    """A context that observes a running model's matmuls. Hooks on modules would miss experts within a stack.

    `observe` is told of each product with a loaded weight: which matrices, and their inputs [matrices, tokens, inputs].
    `replace` is given the inputs in their own shape, and returns those that the product is to use.
    """

    def __init__(
        self,
        model: StreamedModel,
        observe: Callable[[Matrices, torch.Tensor], None] | None = None,
        replace: Callable[[Matrices, torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        super().__init__()
        self._model, self._observe, self._replace = model, observe, replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = _INPUTS_AT.get(getattr(func, "__name__", ""))
        if at is not None and len(args) > at + 1 and args[at + 1].ndim in (2, 3):
            inputs, weight = args[at : at + 2]
            found, count = self._model.find(weight), weight.shape[:-2].numel()
            if found is not None and count <= found.total and inputs.numel():
                if self._observe and func.__name__ not in _GROUPED:
                    self._observe(found, inputs.reshape(count, -1, inputs.shape[-1]))
                if self._replace:
                    args = (*args[:at], self._replace(found, inputs), *args[at + 1 :])
        return func(*args, **kwargs or {})
