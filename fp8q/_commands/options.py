"""The keyword options of the public functions. Each has a flag of the same name.

`public.py` checks what a caller passes against these annotations. The comments give the defaults.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypedDict

from fp8q._checkpoint.checkpoint import Location
from fp8q._dtypes import FLOATS, DType
from fp8q._errors import UsageError
from fp8q._kernels.device_choice import check_device
from fp8q._text import parse_size

if TYPE_CHECKING:
    from fp8q._executor.executor import Executor


class RunOptions(TypedDict, total=False):
    device: object  # "auto"; a string or a torch.device
    max_memory: int | float | str | None
    progress: bool  # False


class WriteOptions(RunOptions, total=False):
    revision: str | None
    exclude: Iterable[str]  # globs of side files
    overwrite: bool  # False
    fsync: bool  # True
    dry_run: bool  # False


class QuantizeOptions(WriteOptions, total=False):
    scheme: str | None  # "fp8-row", or a quantized source's own where only the format changes
    group_size: int | None
    format: str  # "auto"
    skip: Iterable[str]
    rules: Iterable[str] | Mapping[str, str]  # "GLOB=SCHEME", or {glob: scheme}
    like: Location | None  # a quantized checkpoint, whose layout takes the place of the five options above
    allow_missing_mtp: bool  # False
    scales: str | None
    engine: str | Iterable[str]
    strict: bool  # False
    target_size: int | float | str | None  # in bytes, or such as "40GiB"
    importance: Location | None
    calibrate: bool  # False; each of the next three implies it
    text: Location | None  # None: the model writes its own
    max_tokens: int | None  # None: 32,768 on a CPU and 131,072 on a GPU
    sequence_length: int | None
    kv_cache: str | None  # "fp8" implies calibration too, as do the schemes with stored activation scales
    ray: str | None


class TextOptions(RunOptions, total=False):
    max_tokens: int | None  # None: the whole text
    sequence_length: int | None  # None: 512, or the most that the model reads


class CalibrateOptions(TextOptions, total=False):
    revision: str | None


def device_and_memory(options: RunOptions) -> tuple[str, int | None]:
    """The checked --device, and --max-memory in bytes."""
    given = options.get("max_memory")
    size = None if given is None else parse_size(str(given))
    if given is not None and not size:
        raise UsageError(f"--max-memory takes a size such as 512MB or 2GiB, not {given!r}.")
    return check_device(options.get("device", "auto")), size


def find_float(dtype: object) -> DType | None:
    """The float type that a torch dtype or a name such as "float16", "F16" or "fp16" stands for. None stays None."""
    if dtype is None:
        return None
    name = str(dtype).lower().removeprefix("torch.").replace("fp", "f")
    for known in FLOATS.values():
        if name in (known.torch_name, known.name.lower()):
            return known
    raise UsageError(f"The dtype must be bfloat16, float16 or float32, not {dtype}.")


def token_limit(options: TextOptions | QuantizeOptions) -> int | None:
    return _positive("--max-tokens", options.get("max_tokens"))


def sequence_length(options: TextOptions | QuantizeOptions) -> int | None:
    return _positive("--sequence-length", options.get("sequence_length"))


def _positive(flag: str, count: int | None) -> int | None:
    if count is not None and count <= 0:
        raise UsageError(f"{flag} must be a positive whole number, not {count!r}.")
    return count


def start_executor(options: RunOptions) -> "Executor":
    from fp8q._executor.executor import Executor  # a dry run needs none

    return Executor(*device_and_memory(options))
