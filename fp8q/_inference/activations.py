"""The mean square of every input column of a running model's weight matrices."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from fp8q._kernels.interface import Floats
from fp8q._planning.decisions import Decision

# The products that layers are made of, and where the inputs stand among their arguments. The weight comes next.
_INPUTS_AT = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_EXPERT_NUMBER = re.compile(r"experts?[._](\d+)\.")


class InputSquares(TorchFunctionMode):
    """Watches products rather than layers, since stacked experts are no layers and have no hooks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._names = {module: name for name, module in model.named_modules()}
        self._running: list[torch.nn.Module] = []
        # By parameter: the sums of squares [matrices, inputs], and how many tokens reached each matrix [matrices].
        self._tallies: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for module in self._names:
                hooks.enter_context(module.register_forward_pre_hook(self._enter_module))
                hooks.enter_context(module.register_forward_hook(self._leave_module))
            yield

    def by_stored_name(self, decisions: list[Decision]) -> dict[str, Floats]:
        """[inputs] for each weight that a token reached; [experts, inputs] for a stack, zero where none did."""
        means = {name: (sums / counts.clamp_min(1)[:, None]).cpu() for name, (sums, counts) in self._tallies.items()}
        parameter_of, found = _renamer(self._model), {}
        for decision in decisions:
            weight = decision.weight
            if (mean := means.get(parameter_of(weight.name))) is None:
                continue
            if not decision.stack:
                expert = _EXPERT_NUMBER.search(weight.name) if len(mean) > 1 else None
                mean = (mean[int(expert[1]) :][:1] if expert else mean).squeeze(0)
            if mean.shape == (*weight.shape[:-2], decision.sides[1]) and mean.any():
                found[weight.name] = mean.float().numpy()
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = _INPUTS_AT.get(getattr(func, "__name__", ""))
        if at is not None and len(args) > at + 1 and self._running:
            self._observe(args[at], args[at + 1])
        return func(*args, **kwargs or {})

    def _enter_module(self, module: torch.nn.Module, inputs: object) -> None:
        self._running.append(module)

    def _leave_module(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        self._running.pop()

    def _observe(self, inputs: torch.Tensor, weight: torch.Tensor) -> None:
        # Offloaded parameters move on every pass, so they are looked up while their module runs.
        module = self._running[-1]
        for name, parameter in module.named_parameters(self._names[module], recurse=False):
            offset = weight.data_ptr() - parameter.data_ptr()
            if parameter.ndim in (2, 3) and weight.ndim in (2, parameter.ndim) and 0 <= offset < parameter.nbytes:
                matrices = parameter.shape[:-2].numel()
                rows = inputs.reshape(weight.shape[:-2].numel(), -1, inputs.shape[-1])
                self._add(name, matrices, offset * matrices // parameter.nbytes, rows)

    def _add(self, name: str, matrices: int, first: int, rows: torch.Tensor) -> None:
        if name not in self._tallies:
            sums = torch.zeros(matrices, rows.shape[-1], dtype=torch.float64, device=rows.device)
            self._tallies[name] = sums, sums.new_zeros(matrices)
        sums, counts = self._tallies[name]
        squares = rows.float().square()
        sums[first : first + len(rows)] += squares.sum(1)
        # Some models hand every token to every expert, as zeros where it is not routed.
        counts[first : first + len(rows)] += (squares.sum(2) != 0).sum(1)


def _renamer(model: Any) -> Callable[[str], str]:
    """From a name on disk to the parameter that transformers loaded it into, by the loader's own rules."""
    parameters, rules = model.state_dict(), model._weight_conversions
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def rename(name: str) -> str:
        renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
        return renamed if renamed in parameters else name

    return rename
