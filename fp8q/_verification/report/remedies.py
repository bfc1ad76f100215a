"""The flag of `fp8q quantize` that would give a tensor less error."""

import glob
import shlex
from math import prod

from fp8q._formats.format import Format
from fp8q._planning.model.experts import expert_layer
from fp8q._results import TensorReport
from fp8q._schemes import FP8_ROW, FP8_TENSOR
from fp8q._verification.usual import CALIBRATED

# E4M3 gives about 31.5 dB whatever the values' spread, so it surely helps a tensor that is well below that.
_FP8_HELPS_BELOW_DB = 29.0


def remedy(tensor: TensorReport, format: Format) -> str:
    """A --rule or --skip for this tensor alone, quoted for a POSIX shell."""
    pattern = "".join(c if c.isprintable() else "?" for c in glob.escape(tensor.name))
    scheme = _better_scheme(tensor, format)
    return shlex.join(["--rule", f"{pattern}={scheme}"] if scheme else ["--skip", pattern])


def _better_scheme(tensor: TensorReport, format: Format) -> str | None:
    # Loaders that read a config decode the routed experts of all layers with one scheme.
    bound = format.needs_config and (len(tensor.shape) > 2 or expert_layer(tensor.name))
    if bound or not format.mixes_schemes or tensor.sqnr_db is None or tensor.sqnr_db >= _FP8_HELPS_BELOW_DB:
        return None
    if tensor.method == CALIBRATED and tensor.output_bytes >= prod(tensor.shape):  # 8 bits, with a low SQNR on purpose
        return None
    best = next((scheme.name for scheme in (FP8_ROW, FP8_TENSOR) if scheme.name in format.schemes), None)
    return None if best == tensor.scheme else best
