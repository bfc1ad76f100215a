"""Dividing a plan's files among tasks, and choosing the resources that each task requests. Ray then places them."""

from collections.abc import Sequence
from typing import NamedTuple

from fp8q._errors import DeviceError
from fp8q._executor.executor import MOST_WORKERS

_USUAL_CPUS = 4  # for one task: enough to read, compute and write at once


class Node(NamedTuple):
    id: str
    name: str
    cpus: int
    gpus: int


class Task(NamedTuple):
    """The files that one Ray task writes, and the resources that it requests. No file is in two tasks."""

    files: Sequence[str]
    cpus: int
    gpus: int = 0

    @property
    def name(self) -> str:
        return self.files[0]

    def fits(self, node: Node) -> bool:
        return self.cpus <= node.cpus and self.gpus <= node.gpus


def divide(shards: Sequence[str], nodes: Sequence[Node], device: str, searching: bool) -> list[Task]:
    """The tasks for these shards. A CPU task takes one shard. A GPU task takes several, so that its GPU starts once."""
    gpu_nodes = [] if device == "cpu" else [node for node in nodes if node.gpus]
    if device.startswith("cuda") and not gpu_nodes:
        raise DeviceError(f"--device {device}: no node of the Ray cluster has a GPU. Use --device cpu.")
    if gpu_nodes and (searching or device != "auto"):  # a search's near ties must not depend on the node
        nodes = gpu_nodes

    cpus = _cpus_per_task(len(shards), nodes)
    cpus_per_gpu = min((node.cpus // node.gpus for node in gpu_nodes), default=cpus)
    gpu_task_cpus = max(1, min(cpus, cpus_per_gpu))

    # A slot is room for one task. Storage sets the pace on either device, so every slot gets as many shards.
    gpu_slots = sum(min(node.gpus, node.cpus) for node in gpu_nodes)
    cpu_slots = sum(node.cpus // cpus for node in nodes if node not in gpu_nodes)
    slots = gpu_slots + cpu_slots
    gpu_tasks = [Task(shards[slot::slots], gpu_task_cpus, gpus=1) for slot in range(min(gpu_slots, len(shards)))]
    cpu_tasks = [Task([shard], cpus) for index, shard in enumerate(shards) if index % slots >= gpu_slots]
    return gpu_tasks + cpu_tasks


def _cpus_per_task(shards: int, nodes: Sequence[Node]) -> int:
    """More than usual where shards are few, but no more than an executor can use or the smallest node has."""
    cpus_per_shard = sum(node.cpus for node in nodes) // max(1, shards)
    smallest_node = min(node.cpus for node in nodes)
    return min(max(_USUAL_CPUS, cpus_per_shard), MOST_WORKERS, smallest_node)
