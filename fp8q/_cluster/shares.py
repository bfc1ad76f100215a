"""Cutting a plan's files into tasks, and what each task asks Ray for. Where and when it runs is Ray's choice."""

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


class Share(NamedTuple):
    """The files that one task fills. No file is in two shares."""

    files: Sequence[str]
    cpus: int
    gpus: int = 0

    def fits(self, node: Node) -> bool:
        return self.cpus <= node.cpus and self.gpus <= node.gpus


def share_out(shards: Sequence[str], nodes: Sequence[Node], device: str, searching: bool) -> list[Share]:
    """A task on CPUs takes one shard. One on a GPU takes several, so that the GPU is started once."""
    with_gpus = [node for node in nodes if node.gpus and device != "cpu"]
    if device.startswith("cuda") and not with_gpus:
        raise DeviceError(f"--device {device}: no node of the Ray cluster has a GPU. Use --device cpu.")
    if with_gpus and (searching or device != "auto"):  # a search's near ties must not depend on the node
        nodes = with_gpus
    spare = sum(node.cpus for node in nodes) // max(1, len(shards))
    cpus = min(max(_USUAL_CPUS, spare), MOST_WORKERS, *(node.cpus for node in nodes))
    gpus = sum(min(node.gpus, node.cpus) for node in with_gpus)
    places = gpus + sum(node.cpus // cpus for node in nodes if node not in with_gpus)
    beside_gpu = max(1, min([cpus, *(node.cpus // node.gpus for node in with_gpus)]))
    # Storage sets the pace on either device, so every place in the cluster is dealt the same number of shards.
    on_gpus = [Share(shards[place::places], beside_gpu, 1) for place in range(min(gpus, len(shards)))]
    return on_gpus + [Share([name], cpus) for number, name in enumerate(shards) if number % places >= gpus]
