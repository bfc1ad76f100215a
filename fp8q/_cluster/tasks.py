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
from fp8q._cluster.scheduling import Task
from fp8q._errors import CheckpointError, DeviceError
from fp8q._executor.executor import Executor
from fp8q._progress import Advance
from fp8q._version import VERSION
from fp8q._writing.runner import LocalRunner
from fp8q._writing.writer import Writer, Written

REPORT_SECONDS = 0.2

_RETRIES = 5  # of a task whose worker died
_SAMPLE_BYTES = 4096
_SHARE_IT = "Every node needs it at that path, on a shared file system."


@dataclass(frozen=True)
class RunSpec:
    """What the tasks of one run have in common."""

    writer: Writer
    device: str
    max_memory: int | None
    marker: Path  # a file that the driver has just made among the staged ones
    samples: dict[str, str]  # sample_inputs() on the driver
    version: str = VERSION


class Supervisor:
    """An actor that submits a run's tasks and collects their progress.

    Ray ends the tasks when the actor that submitted them is killed. That stands in for ray.cancel(), which aborts the
    calling process if it meets a task that is just finishing.
    """

    def __init__(self) -> None:
        self._done: dict[str, int] = {}  # bytes, by task

    def submit(self, tasks: list[Task], spec_refs: list[Any]) -> list[Any]:
        """Start the tasks, and return references to their results.

        The one reference to the RunSpec comes in a list, because Ray would fetch and unpickle a bare one here.
        """
        (spec_ref,) = spec_refs
        supervisor = ray.get_runtime_context().current_actor
        # With num_gpus given here and not in options(), Ray ends the process after the task, which frees the GPU.
        by_gpus = {gpus: ray.remote(num_gpus=gpus, max_retries=_RETRIES)(run_task) for gpus in (0, 1)}
        return [by_gpus[task.gpus].options(num_cpus=task.cpus).remote(spec_ref, task, supervisor) for task in tasks]

    def report(self, task_name: str, size: int) -> None:
        """Record the bytes that a task has done. A retried task counts from zero again, so the largest count stands."""
        self._done[task_name] = max(size, self._done.get(task_name, 0))

    def progress(self) -> dict[str, int]:
        return self._done


def version_probe() -> Callable[[], str | None]:
    """A function that returns a node's version of fp8q, or None if it has none.

    It is nested so that Ray sends its code and not its name, which a node without this fp8q could not look up.
    """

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
    """For each input file, a digest of its last bytes. It shows when a worker has another file at the same path."""
    source = writer.plan.source
    if source.folder.remote:  # the commit fixes the content, so one small read is enough to test access
        return {source.folder.label: source.folder.read(source.shards[0].name, 0, 8).hex()}
    inputs: list[tuple[Folder, str]] = [(source.folder, name) for name in source.files]
    if importance := writer.importance:
        inputs.append((importance.folder, importance.folder.location.name))
    return {str(folder.path(name)): _digest_end(folder, name) for folder, name in inputs}


def _digest_end(folder: Folder, name: str) -> str:
    start = max(0, folder.sizes[name] - _SAMPLE_BYTES)
    return xxhash.xxh3_64_hexdigest(folder.read(name, start, 2 * _SAMPLE_BYTES))


def check_worker(spec: RunSpec) -> None:
    """Raise unless this node has the driver's fp8q, sees the same inputs, and can write to the staging folder."""
    host, staged = socket.gethostname(), spec.marker.parent
    check_version(host, VERSION, spec.version)
    try:
        samples = sample_inputs(spec.writer)
    except CheckpointError as error:
        remedy = "" if spec.writer.plan.source.folder.remote else f" {_SHARE_IT}"
        raise DeviceError(f"Ray worker {host} cannot see the source.{remedy} ({error})") from None
    if stale := [path for path, sample in samples.items() if sample != spec.samples[path]]:
        raise DeviceError(f"Ray worker {host} sees a different file at {stale[0]}. {_SHARE_IT}")
    if not spec.marker.exists():
        raise DeviceError(f"Ray worker {host} cannot see the output's staging folder {staged}. {_SHARE_IT}")
    try:
        tempfile.TemporaryFile(dir=staged).close()
    except OSError as error:
        raise DeviceError(
            f"Ray worker {host} cannot write to {staged} ({error.strerror}). Run Ray as a user who can."
        ) from None


def run_task(spec: RunSpec, task: Task, supervisor: Any) -> Written:
    check_worker(spec)  # this node may have joined since the run began
    executor = Executor(spec.device if task.gpus else "cpu", spec.max_memory, task.cpus)
    executor.devices.start(one_device=True)  # a GPU that Ray has set aside is used, however short the task
    written = LocalRunner(executor).run(spec.writer, task.files, _reporter(supervisor, task.name))
    # Each task knows its GPU as cuda:0, so the number would mislead.
    written.devices = Counter({device.partition(":")[0]: size for device, size in written.devices.items()})
    return written


def _reporter(supervisor: Any, task_name: str) -> Advance:
    """A function that counts a task's bytes, and sends the total to the supervisor every REPORT_SECONDS."""
    done, next_report = 0, 0.0

    def advance(size: int) -> None:
        nonlocal done, next_report
        done += size
        if size and time.monotonic() >= next_report:
            next_report = time.monotonic() + REPORT_SECONDS
            supervisor.report.remote(task_name, done)

    return advance
