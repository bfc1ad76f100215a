"""Writing a plan's files as Ray tasks, over a shared file system. Ray's driver, this process, stages and publishes."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fp8q._cluster.scheduling import Node, Task, divide
from fp8q._cluster.session import session
from fp8q._cluster.tasks import (
    REPORT_SECONDS,
    RunSpec,
    Supervisor,
    check_version,
    check_worker,
    sample_inputs,
    version_probe,
)
from fp8q._errors import DeviceError, Error, UsageError
from fp8q._executor.executor import Executor
from fp8q._kernels.device_choice import gpu_index
from fp8q._progress import Advance
from fp8q._writing.writer import Writer, Written

_STOP_SECONDS = 0.5
_LOST_NODE_SECONDS = 60.0  # how long tasks wait for a node to replace the last one that they fit on
_RESUME = "Check the cluster, then run the same command again to resume."


class Cluster:
    """A Runner that uses a Ray cluster."""

    def __init__(self, address: str, device: str, max_memory: int | None) -> None:
        if gpu_index(device):
            raise UsageError(f"--device {device} cannot go with --ray, which assigns the GPUs. Use --device cuda.")
        self._address, self._device, self._max_memory = address, device, max_memory

    def prepare(self, writer: Writer) -> None:
        writer.prepare(Executor("cpu", self._max_memory))

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        with (
            session(self._address),
            _explaining_ray(),
            writer.plan.source.folder.fetching([]),  # a Hub model's config and index; the workers fetch its shards
            _marker_file(writer) as marker,
        ):
            nodes = _live_nodes()
            driver_id = ray.get_runtime_context().get_node_id()
            tasks = self._tasks(writer, names, [node for node in nodes if node.cpus])
            spec = RunSpec(writer, self._device, self._max_memory, marker, sample_inputs(writer))
            spec_ref = ray.put(spec)
            _check_nodes([node for node in nodes if node.cpus or node.id == driver_id], spec.version, spec_ref)
            with _supervisor(driver_id) as supervisor:  # there, the run survives the loss of any other node
                result_refs = ray.get(supervisor.submit.remote(tasks, [spec_ref]))
                running = dict(zip(result_refs, tasks, strict=True))
                return _collect(running, _Progress(writer, advance, supervisor))

    def _tasks(self, writer: Writer, names: Sequence[str], workers: list[Node]) -> list[Task]:
        """One task that copies the side files, if there are any, and the tasks that write the shards."""
        if not workers:
            raise DeviceError("The Ray cluster has no node with a CPU for tasks. Add one with `ray start`.")
        plan = writer.plan
        side_files = [name for name in names if name in plan.source.extras]
        shards = [name for name in names if name not in side_files]
        tasks = divide(shards, workers, self._device, plan.searches)
        return [Task(side_files, cpus=1), *tasks] if side_files else tasks


class _Progress:
    """Advances the driver's progress bar by the bytes that the tasks report to the supervisor."""

    def __init__(self, writer: Writer, advance: Advance, supervisor: Any) -> None:
        self._writer, self._advance, self._supervisor = writer, advance, supervisor
        self._shown: Counter[str] = Counter()  # bytes, by task
        self._request = supervisor.progress.remote()

    def poll(self) -> None:
        answered, _ = ray.wait([self._request], timeout=0)
        if answered:
            for task_name, size in ray.get(self._request).items():
                self._show(task_name, size)
            self._request = self._supervisor.progress.remote()

    def finish(self, task: Task) -> None:
        self._show(task.name, self._writer.progress_bytes(task.files))

    def _show(self, task_name: str, size: int) -> None:
        if size > self._shown[task_name]:
            self._advance(size - self._shown[task_name])
            self._shown[task_name] = size


def _live_nodes() -> list[Node]:
    return [
        Node(
            id=node["NodeID"],
            name=node["NodeManagerHostname"],
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _on_node(target: Any, node_id: str) -> Any:
    """A function or class as a remote one that runs on this node, without waiting for a free CPU."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(target).options(num_cpus=0, scheduling_strategy=strategy)


def _check_nodes(nodes: list[Node], version: str, spec_ref: Any) -> None:
    """Raise for a node that cannot take part. Versions come first, since another fp8q might misread the RunSpec."""
    versions = ray.get([_on_node(version_probe(), node.id).remote() for node in nodes])
    for node, found in zip(nodes, versions, strict=True):
        check_version(node.name, found, version)
    ray.get([_on_node(check_worker, node.id).remote(spec_ref) for node in nodes])


def _collect(running: dict[Any, Task], progress: _Progress) -> Written:
    """Wait for the tasks, given by the references to their results, and add up what they wrote."""
    written = Written()
    last_schedulable = time.monotonic()
    while running:
        finished, _ = ray.wait(list(running), timeout=REPORT_SECONDS)
        for result_ref in finished:
            written.add(ray.get(result_ref))
            progress.finish(running.pop(result_ref))
        progress.poll()
        if _schedulable(running.values(), _live_nodes()):
            last_schedulable = time.monotonic()
        elif time.monotonic() - last_schedulable > _LOST_NODE_SECONDS:
            raise DeviceError(f"The Ray cluster has lost every node that could finish this run. {_RESUME}")
    return written


def _schedulable(tasks: Iterable[Task], nodes: list[Node]) -> bool:
    """Whether every task fits on some node."""
    return all(any(task.fits(node) for node in nodes) for task in tasks)


@contextmanager
def _supervisor(node_id: str) -> Iterator[Any]:
    """A Supervisor on this node. Leaving the block kills it, and with it any task that is still running."""
    supervisor = _on_node(Supervisor, node_id).remote()
    try:
        yield supervisor
    except BaseException:
        ray.kill(supervisor)
        time.sleep(_STOP_SECONDS)  # the staged files may be about to be discarded, or handed to another run
        raise
    ray.kill(supervisor)


@contextmanager
def _marker_file(writer: Writer) -> Iterator[Path]:
    """A new file in the staging folder. A worker that sees it shares that folder with the driver."""
    path = writer.staged.folder / f"{uuid.uuid4().hex}.marker"
    path.touch()
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _explaining_ray() -> Iterator[None]:
    """Raise a task's error as a local run would, and a failure of Ray itself as a DeviceError."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, Error | OSError | MemoryError):
            raise error.cause from None
        raise
    except RayError as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"Ray could not finish a task ({type(error).__name__}: {cause}). {_RESUME}") from None
