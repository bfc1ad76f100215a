"""The error that has built up in the residual stream, so that the linears that add to the stream can cancel it.

No table says which modules those are. In each layer, the layer's output minus its input is fitted as a weighted sum of
its modules' outputs. If the fit is close, its weights serve for the next layer that has the same modules. If it is not,
as where a norm follows each branch, nothing is corrected.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8q._inference.lockstep import current_pass
from fp8q._inference.streaming import Pause

_FITTED_TOKENS = 32  # the last of the first batch, since a window's first token often has huge activations
_MAX_MISFIT = 0.1  # of the norm of what the layer adds; rounding to bf16 alone leaves a few percent
_MIN_SHARE = 0.02  # a module that accounts for less of that norm does not add to the stream


class ResidualStream:
    def __init__(self) -> None:
        self._fits: dict[tuple[str, ...], dict[str, float]] = {}  # by a layer's modules: each one's multiplier
        self._hooks = ExitStack()
        self._multipliers: dict[str, float] = {}  # in the current layer, by the module's full name
        self._errors: dict[int, Tensor] = {}  # by batch: the source's stream minus the quantized one, [tokens, hidden]
        self._samples: dict[str, Tensor] = {}  # of the modules' outputs

    def enter(self, layer: Pause, modules: list[str]) -> None:
        """Follow the stream through a layer. `modules` names those in it that have a weight matrix."""
        self.leave()
        hidden = layer.calls[0].inputs[0] if layer.calls and layer.calls[0].inputs else None
        has_both_models = len(layer.calls) == len(layer.source_calls)
        if not (isinstance(hidden, Tensor) and hidden.is_floating_point() and has_both_models):
            return
        paths = tuple(name.removeprefix(f"{layer.name}.") for name in modules if name != layer.name)
        self._multipliers = {f"{layer.name}.{path}": value for path, value in self._fits.get(paths, {}).items()}
        if self._multipliers:
            for call, source_call in zip(layer.calls, layer.source_calls, strict=True):
                self._errors[call.batch] = (source_call.inputs[0] - call.inputs[0]).flatten(0, -2)
        for path in paths:
            hook = partial(self._after_module, f"{layer.name}.{path}", path, hidden.shape)
            self._hooks.enter_context(layer.module.get_submodule(path).register_forward_hook(hook))
        hook = partial(self._after_layer, paths, _sample(hidden))
        self._hooks.enter_context(layer.module.register_forward_hook(hook))

    def leave(self) -> None:
        self._hooks.close()
        self._multipliers, self._errors, self._samples = {}, {}, {}

    def correction(self, module: str, batch: int) -> Tensor | None:
        """[tokens, hidden]: what the module would have to add to its output to cancel the error, if it can."""
        multiplier = self._multipliers.get(module)
        if multiplier is None:
            return None
        return self._errors[batch] if multiplier == 1 else self._errors[batch] / multiplier

    def _after_module(self, name: str, path: str, shape: torch.Size, module: object, args: object, output: Any) -> None:
        running, output = current_pass(), _first(output)
        if running is None or not isinstance(output, Tensor) or output.shape[-1] != shape[-1]:
            return
        if running.batch == 0 and running.replaced and output.numel() == shape.numel():
            self._samples[path] = _sample(output)
        error = self._errors.get(running.batch)
        if name in self._multipliers and error is not None and output.numel() == error.numel():
            sign = -1 if running.replaced else 1
            error.add_(output.reshape(error.shape), alpha=sign * self._multipliers[name])

    def _after_layer(self, paths: tuple[str, ...], before: Tensor, module: object, args: object, output: Any) -> None:
        running, output = current_pass(), _first(output)
        if running is not None and running.batch == 0 and running.replaced and isinstance(output, Tensor):
            after = _sample(output)
            self._fits[paths] = fit_multipliers(self._samples, after - before) if after.shape == before.shape else {}


def fit_multipliers(outputs: dict[str, Tensor], added: Tensor) -> dict[str, float]:
    """The multipliers with which some of these flat outputs sum to `added`. It is empty if there are none."""
    if not outputs:
        return {}
    columns, added = torch.stack(list(outputs.values()), 1).cpu().double(), added.cpu().double()
    if not (columns.isfinite().all() and added.isfinite().all()):
        return {}
    multipliers = torch.linalg.lstsq(columns, added[:, None], driver="gelsd").solution[:, 0]
    if (columns @ multipliers - added).norm() >= _MAX_MISFIT * added.norm():
        return {}
    shares = multipliers.abs() * columns.norm(dim=0) / added.norm()
    fitted = zip(outputs, multipliers.tolist(), shares.tolist(), strict=True)
    return {path: float(f"{multiplier:.2g}") for path, multiplier, share in fitted if share > _MIN_SHARE}


def _sample(hidden: Tensor) -> Tensor:
    return hidden.flatten(0, -2)[-_FITTED_TOKENS:].flatten().to(torch.float32, copy=True)


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output
