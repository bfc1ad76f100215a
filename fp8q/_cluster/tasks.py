"""What runs on a cluster's workers."""

import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import xxhash

from fp8q._checkpoint.folder import Folder
from fp8q._cluster.shares import Share
from fp8q._errors import CheckpointError, DeviceError
from fp8q._executor.executor import Advance, Executor
from fp8q._version import VERSION
from fp8q._writing.runner import LocalRunner
from fp8q._writing.writer import Writer, Written

REPORT_SECONDS = 0.2

_RETRIES = 5  # of a task whose worker died
_SAMPLE_BYTES = 4096
_SHARE_IT = "Every node needs it at that path, on a shared file system."


@dataclass(frozen=True)
class Assignment:
    """What the tasks of one run have in common."""

    writer: Writer
    device: str
    max_memory: int | None
    marker: Path  # a file that the driver has just made among the staged ones
    samples: dict[str, str]  # of the inputs, as the driver sees them
    version: str = VERSION


class Owner:
    """An actor that submits a run's tasks and holds their progress. Ray ends the tasks when their owner is killed.

    That stands in for ray.cancel(), which aborts the calling process if it meets a task that is just finishing.
    """

    def __init__(self) -> None:
        self._done: dict[str, int] = {}

    def submit(self, shares: list[Share], boxed: list[Any]) -> list[Any]:
        """`boxed` holds a reference to the Assignment, which Ray would unpack here if it came bare."""
        # Told of a GPU here rather than in options(), Ray ends the process after the task, which frees the GPU.
        tasks = {gpus: ray.remote(num_gpus=gpus, max_retries=_RETRIES)(fill) for gpus in (0, 1)}
        owner = ray.get_runtime_context().current_actor
        return [tasks[share.gpus].options(num_cpus=share.cpus).remote(*boxed, share, owner) for share in shares]

    def report(self, task: str, size: int) -> None:
        """A retried task counts from zero again, so the highest count stands."""
        self._done[task] = max(size, self._done.get(task, 0))

    def read(self) -> dict[str, int]:
        return self._done


def version_probe() -> Callable[[], str | None]:
    """Ray sends a nested function by value, so this one runs where fp8q is absent or different."""

    def installed_version() -> str | None:
        try:
            from fp8q import __version__
        except ImportError:
            return None
        return __version__

    return installed_version


def check_version(host: str, found: str | None, wanted: str) -> None:
    if found != wanted:
        has = f"has fp8q {found}" if found else "cannot import fp8q"
        raise DeviceError(f"Ray worker {host} {has}, and this is fp8q {wanted}. Install that version on every node.")


def sample_inputs(writer: Writer) -> dict[str, str]:
    """Digests of how the inputs end, which tell a stale copy at the same path from the file itself."""
    source = writer.plan.source
    if source.folder.remote:  # its commit fixes its content, which leaves only access in doubt
        return {source.folder.label: source.folder.read(source.shards[0].name, 0, 8).hex()}
    inputs: list[tuple[Folder, str]] = [(source.folder, name) for name in source.files]
    if importance := writer.importance:
        inputs.append((importance.folder, importance.folder.location.name))
    return {str(folder.path(name)): _digest_end(folder, name) for folder, name in inputs}


def _digest_end(folder: Folder, name: str) -> str:
    start = max(0, folder.sizes[name] - _SAMPLE_BYTES)
    return xxhash.xxh3_64_hexdigest(folder.read(name, start, 2 * _SAMPLE_BYTES))


def check_worker(assignment: Assignment) -> None:
    host, staged = socket.gethostname(), assignment.marker.parent
    check_version(host, VERSION, assignment.version)
    try:
        samples = sample_inputs(assignment.writer)
    except CheckpointError as error:
        remedy = "" if assignment.writer.plan.source.folder.remote else f" {_SHARE_IT}"
        raise DeviceError(f"Ray worker {host} cannot see the source.{remedy} ({error})") from None
    if stale := [path for path, sample in samples.items() if sample != assignment.samples[path]]:
        raise DeviceError(f"Ray worker {host} sees a different file at {stale[0]}. {_SHARE_IT}")
    if not assignment.marker.exists():
        raise DeviceError(f"Ray worker {host} cannot see the output's staging folder {staged}. {_SHARE_IT}")
    try:
        tempfile.TemporaryFile(dir=staged).close()
    except OSError as error:
        raise DeviceError(
            f"Ray worker {host} cannot write to {staged} ({error.strerror}). Run Ray as a user who can."
        ) from None


def fill(assignment: Assignment, share: Share, owner: Any) -> Written:
    check_worker(assignment)  # this node may have joined since the run began
    executor = Executor(assignment.device if share.gpus else "cpu", assignment.max_memory, share.cpus)
    executor.devices.start(one_device=True)  # a GPU that Ray has set aside is used, however short the task
    written = LocalRunner(executor).run(assignment.writer, share.files, _reporter(owner, share.files[0]))
    # Each task knows its GPU as cuda:0, so the number would mislead.
    written.devices = Counter({device.partition(":")[0]: size for device, size in written.devices.items()})
    return written


def _reporter(owner: Any, task: str) -> Advance:
    done, due = 0, 0.0

    def advance(size: int) -> None:
        nonlocal done, due
        done += size
        if size and time.monotonic() >= due:
            due = time.monotonic() + REPORT_SECONDS
            owner.report.remote(task, done)

    return advance
