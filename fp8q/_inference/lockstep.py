"""Many forward passes of one model, each in a greenlet, so that all can wait before the same module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet

_UNSET = object()


@dataclass(frozen=True)
class Call:
    """What one batch is about to call a module with."""

    batch: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> list[Any]:
        """The arguments in the order given. For experts: hidden states, then chosen experts and their weights."""
        return [*self.args, *self.kwargs.values()]


class Waiting(NamedTuple):
    module: str
    call: Call


class Pass(greenlet):
    """One batch's forward pass. It runs only within `advance`."""

    def __init__(self, forward: Callable[[], Any], batch: int, replaced: bool, device: torch.device) -> None:
        super().__init__(forward)
        self.batch = batch
        self.replaced = replaced  # whether it runs on replaced weights, or on the source's
        self.waiting: Waiting | None = None  # the module before which it stands
        self.expert: int | None = None  # within a module of experts, the one that it needs next
        self.layers: list[str] = []  # those that it is inside
        self.layers_entered = 0
        self.state: dict[tuple[int, str], Any] = {}  # see ModuleState
        self._device = device

    def advance(self) -> Any:
        """Run to the next wait. At the end of the pass, return the model's output."""
        # torch keeps these by thread and not by greenlet, so they are set afresh for every turn.
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return self.switch()

    def abandon(self) -> None:
        """Unwind it, which frees its activations."""
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            self.throw()

    def wait_before(self, module: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.waiting = Waiting(module, Call(self.batch, args, kwargs))
        self._wait()
        self.waiting = None

    def wait_for_expert(self, expert: int) -> None:
        self.expert = expert
        self._wait()
        self.expert = None

    def _wait(self) -> None:
        assert self.parent is not None
        self.parent.switch()


class ModuleState:
    """Keeps the passes apart in a model that leaves tensors on its modules while it runs, as recurrent ones can."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._attributes = [vars(module) for module in model.modules()]
        self._as_built = [dict(attributes) for attributes in self._attributes]
        self._found: list[tuple[int, str]] = []  # the module's index and the attribute's name

    def scan(self) -> None:
        """Look for such tensors. Parameters and buffers are not among a module's plain attributes."""
        self._found = [
            (index, name)
            for index, attributes in enumerate(self._attributes)
            for name, value in attributes.items()
            if isinstance(value, torch.Tensor)
        ]

    def save(self, running: Pass) -> None:
        running.state = {(index, name): self._attributes[index].get(name, _UNSET) for index, name in self._found}

    def restore(self, running: Pass) -> None:
        """Give the modules this pass's attributes. Any that it has not set get their initial values."""
        for index, name in {*self._found, *running.state}:
            value = running.state.get((index, name), self._as_built[index].get(name, _UNSET))
            if value is _UNSET:
                self._attributes[index].pop(name, None)
            else:
                self._attributes[index][name] = value


def current_pass() -> Pass | None:
    """The pass that is running, or None in code that calls a module directly."""
    running = getcurrent()
    return running if isinstance(running, Pass) else None
