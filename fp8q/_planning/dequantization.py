"""The plan that turns a quantized checkpoint back into plain floats."""

from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import DType
from fp8q._errors import CheckpointError
from fp8q._formats.reading import Model
from fp8q._planning.model.experts import restack
from fp8q._planning.plan import Copy, Decode, Plan, Step
from fp8q._planning.sharding import place
from fp8q._results import DEQUANTIZED
from fp8q._weights import Quantized, Weight

_COPY, _DECODE = Copy(), Decode()


def dense_target(weight: Weight, dtype: DType | None = None) -> Tensor:
    """A quantized weight as floats, or a plain one as it is."""
    return Tensor(weight.name, dtype.name if dtype and isinstance(weight, Quantized) else weight.dtype, weight.shape)


def dense_step(weight: Weight, reason: str | None, dtype: DType | None = None) -> Step:
    return Step(weight, dense_target(weight, dtype), _DECODE if isinstance(weight, Quantized) else _COPY, reason)


def plan_dequantization(model: Model, dtype: DType | None) -> Plan:
    model.require_sound()
    checkpoint, config = model.checkpoint, model.checkpoint.config
    if not model.quantized:
        raise CheckpointError(f"{checkpoint.folder.label}: it is not quantized, so there is nothing to undo.")
    steps = [
        dense_step(weight, DEQUANTIZED if isinstance(weight, Quantized) else "not quantized", dtype)
        for weight in restack(model.weights, config)
    ]
    return place(model, None, steps, config.rewritten(None, dtype) if config.present else None)
