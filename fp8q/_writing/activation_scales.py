"""The bytes of a stored activation scale, from a measured amax or from the source's own scale."""

from collections.abc import Mapping

import numpy as np

from fp8q._activations import ActivationScale
from fp8q._checkpoint.folder import Folder, locate
from fp8q._errors import CheckpointError
from fp8q._executor.packing import from_floats, read_tensor

# Loaders hold a multiplying scale in the model's dtype. Both 16-bit types hold any bf16 value in this range exactly.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-14, 2.0**15
_LEAST_AMAX = 2.0**-20  # keeps qmax / amax finite


def scale_bytes(scale: ActivationScale, amaxes: Mapping[str, float], source: Folder) -> bytes:
    """`amaxes` has the largest magnitude that calibration saw, by the name of the scale's tensor."""
    if scale.origin is None:
        value = _from_amax(scale, amaxes[scale.tensor.name])
    else:
        value = _read(scale.origin, source)
        if scale.origin.divides != scale.divides:
            value = 1 / value
    return from_floats(np.array([value], np.float32).view(np.uint8), scale.tensor.dtype).tobytes()


def _from_amax(scale: ActivationScale, amax: float) -> float:
    if scale.divides:
        return scale.qmax / max(amax, _LEAST_AMAX)
    exact = min(max(amax / scale.qmax, _LEAST_SCALE), _LARGEST_SCALE)
    mantissa, exponent = np.frexp(exact)
    return float(np.ldexp(np.ceil(mantissa * 2**8), exponent - 8))  # up to bf16, so that amax is not clipped


def _read(scale: ActivationScale, source: Folder) -> float:
    tensor = scale.tensor
    values = read_tensor(source, tensor)
    if values.size != 1 or not 0 < values[0] < np.inf:
        raise CheckpointError(
            f"{locate(source, tensor.file)}: {tensor.name} is not one finite, positive scale. "
            "Start from the unquantized model."
        )
    return float(values[0])
