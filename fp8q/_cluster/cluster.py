"""Filling a plan's files as Ray tasks, over a shared file system. Staging and publishing stay with the driver."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fp8q._cluster.session import session
from fp8q._cluster.shares import Node, Share, share_out
from fp8q._cluster.tasks import (
    REPORT_SECONDS,
    Assignment,
    Owner,
    check_version,
    check_worker,
    sample_inputs,
    version_probe,
)
from fp8q._errors import DeviceError, Error, UsageError
from fp8q._executor.executor import Advance, Executor
from fp8q._writing.writer import Writer, Written

_STOP_SECONDS = 0.5
_LOST_NODE_SECONDS = 60.0  # how long tasks wait for a node to replace the last one that they fit on
_RESUME = "Check the cluster, then run the same command again to resume."


class Cluster:
    """A Runner."""

    def __init__(self, address: str, device: str, max_memory: int | None) -> None:
        if int(device.partition(":")[2] or 0):
            raise UsageError(f"--device {device} cannot go with --ray, which assigns the GPUs. Use --device cuda.")
        self._address, self._device, self._max_memory = address, device, max_memory

    def prepare(self, writer: Writer) -> None:
        writer.prepare(Executor("cpu", self._max_memory))

    def run(self, writer: Writer, names: Sequence[str], advance: Advance) -> Written:
        # Workers fetch a Hub model's shards. The driver adds the config and the index to its own cache.
        with session(self._address), _own_errors(), writer.plan.source.folder.fetching([]), _marker(writer) as marker:
            nodes, here = _nodes(), ray.get_runtime_context().get_node_id()
            if not (workers := [node for node in nodes if node.cpus]):
                raise DeviceError("The Ray cluster has no node with a CPU for tasks. Add one with `ray start`.")
            shares = self._share_out(writer, names, workers)
            assignment = Assignment(writer, self._device, self._max_memory, marker, sample_inputs(writer))
            sent = ray.put(assignment)
            _check_nodes([node for node in nodes if node.cpus or node.id == here], assignment.version, sent)
            with _owner(here) as owner:  # on the driver's node, so that the run survives the loss of any other
                tasks = ray.get(owner.submit.remote(shares, [sent]))
                return _collect(dict(zip(tasks, shares, strict=True)), _Progress(writer, advance, owner))

    def _share_out(self, writer: Writer, names: Sequence[str], nodes: list[Node]) -> list[Share]:
        plan = writer.plan
        copies = [name for name in names if name in plan.source.extras]
        shares = share_out([name for name in names if name not in copies], nodes, self._device, plan.searches)
        return [Share(copies, cpus=1), *shares] if copies else shares


class _Progress:
    """Moves the driver's one bar by what the tasks report."""

    def __init__(self, writer: Writer, advance: Advance, owner: Any) -> None:
        self._writer, self._advance, self._owner = writer, advance, owner
        self._shown: Counter[str] = Counter()
        self._reading = owner.read.remote()

    def poll(self) -> None:
        if ray.wait([self._reading], timeout=0)[0]:
            for task, size in ray.get(self._reading).items():
                self._show(task, size)
            self._reading = self._owner.read.remote()

    def finish(self, share: Share) -> None:
        self._show(share.files[0], self._writer.progress_bytes(share.files))

    def _show(self, task: str, size: int) -> None:
        if size > self._shown[task]:
            self._advance(size - self._shown[task])
            self._shown[task] = size


def _nodes() -> list[Node]:
    return [
        Node(n["NodeID"], n["NodeManagerHostname"], *(int(n["Resources"].get(kind, 0)) for kind in ("CPU", "GPU")))
        for n in ray.nodes()
        if n["Alive"]
    ]


def _on(node_id: str) -> dict[str, Any]:
    """Options for a light errand on one node, which need not wait for a free CPU."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _check_nodes(nodes: list[Node], version: str, assignment: Any) -> None:
    """Versions come first: no other fp8q can be trusted to unpack the assignment."""
    probe, check = ray.remote(version_probe()), ray.remote(check_worker)
    for node, found in zip(nodes, ray.get([probe.options(**_on(node.id)).remote() for node in nodes]), strict=True):
        check_version(node.name, found, version)
    ray.get([check.options(**_on(node.id)).remote(assignment) for node in nodes])


def _collect(running: dict[Any, Share], progress: _Progress) -> Written:
    written, last_fitted = Written(), time.monotonic()
    while running:
        for finished in ray.wait(list(running), timeout=REPORT_SECONDS)[0]:
            written.add(ray.get(finished))
            progress.finish(running.pop(finished))
        progress.poll()
        nodes = _nodes()
        if all(any(map(share.fits, nodes)) for share in running.values()):
            last_fitted = time.monotonic()
        elif time.monotonic() - last_fitted > _LOST_NODE_SECONDS:
            raise DeviceError(f"The Ray cluster has lost every node that could finish this run. {_RESUME}")
    return written


@contextmanager
def _owner(node_id: str) -> Iterator[Any]:
    owner = ray.remote(Owner).options(**_on(node_id)).remote()
    try:
        yield owner
    except BaseException:
        ray.kill(owner)
        time.sleep(_STOP_SECONDS)  # the staged files may be about to be discarded, or handed to another run
        raise
    ray.kill(owner)


@contextmanager
def _marker(writer: Writer) -> Iterator[Path]:
    path = writer.staged.folder / f"{uuid.uuid4().hex}.marker"
    path.touch()
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _own_errors() -> Iterator[None]:
    """Raise what a local run would have, and Ray's own failures as a DeviceError."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, Error | OSError | MemoryError):
            raise error.cause from None
        raise
    except RayError as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceError(f"Ray could not finish a task ({type(error).__name__}: {cause}). {_RESUME}") from None
