"""Finding where a layer's inputs can be smoothed, by trying it.

The layer runs on a few tokens, which shows the modules that read the same input. Each norm or linear that ran shortly
before them might be what makes that input. It is tried with random powers of two, which floats hold exactly, and it is
accepted only if no bit of the layer's output changes. So a norm that applies `1 + w`, a reader that was overlooked, a
clamp and an input that also feeds the residual stream all end the same way: with no fold.
"""

import random
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.pytorch_utils import Conv1D

from fp8q._dtypes import F16, FLOATS
from fp8q._executor.smoothing import Smoothing
from fp8q._folds import LEAST_EXPONENT, MOST_EXPONENT, Fold
from fp8q._inference.lockstep import Call
from fp8q._inference.streaming import StreamedModel
from fp8q._inference.weight_reader import rescale
from fp8q._kernels.interface import ChannelFactors
from fp8q._planning.plan import Copy, Round, Step

_MOST_TRIES = 4  # for each input; the module that ran last is nearly always the one that makes it
_TRIAL_DIGITS = [str(exponent - LEAST_EXPONENT) for exponent in (-1, 0, 1)]
# A trial applies its fold this often. Values then grow enough to meet any clamp, which a few tokens might stay below.
_TRIAL_REPEATS = 12
_LARGEST_F16 = F16.qmax / 2 ** (MOST_EXPONENT - LEAST_EXPONENT)  # a larger fp16 weight might overflow


class Site(NamedTuple):
    """A fold that leaves its layer's output as it is. Its exponents are still to be chosen."""

    fold: Fold
    reader: str  # a module that takes the activation as its first argument
    kind: str  # the module that makes the activation, by its path within the layer


class FoldFinder:
    def __init__(self, model: StreamedModel, steps: list[Step], wanted: Container[str]) -> None:
        """`wanted` names the weights whose inputs are worth smoothing."""
        self._model, self._wanted = model, wanted
        self._steps = {step.target.name: step for step in steps}
        self._tied = {name for pair in model.module.all_tied_weights_keys.items() for name in pair}
        self._weights_of: dict[str, list[str]] = {}  # by parameter
        for name, place in model.places.items():
            for parameter in place.parameters:
                self._weights_of.setdefault(parameter, []).append(name)
        self._unused = [name for name in self._steps if name not in model.places]

    def sites(self, layer: str, call: Call) -> Iterator[Site]:
        """Find the folds of a loaded layer. `call` has the arguments with which a short batch is about to call it."""
        with self._recording(layer) as inputs:
            expected = self._run(layer, call)
        order, unseen = list(inputs), self._uncalled_widths(layer, inputs)
        for readers in self._sharing_an_input(inputs):
            width = inputs[readers[0]].shape[-1]
            columns = [self._columns(reader, width) for reader in readers]
            multiplied = {name: axis for each in columns for name, axis in each.items()}
            wanted = [name for name in multiplied if name in self._wanted]
            # A trial may not show a reader that is left out: a sparse attention's indexer acts only on long text.
            if not (wanted and all(columns)) or width in unseen:
                continue
            earlier = reversed(order[: order.index(readers[0])])
            guesses = ((name, fold) for name in earlier for fold in self._guesses(name, readers[0], width, multiplied))
            for maker, fold in islice(guesses, _MOST_TRIES):
                if self._stays_finite(layer, fold) and self._keeps_output(layer, call, fold, expected):
                    yield Site(fold, self._model.places[wanted[0]].module, maker.removeprefix(layer))
                    break

    @contextmanager
    def _recording(self, layer: str) -> Iterator[dict[str, Tensor]]:
        """The first input of each module that has parameters, as [tokens, width], in the order of the calls."""
        inputs: dict[str, Tensor] = {}

        def record(name: str, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            first = next(iter([*args, *kwargs.values()]), None)
            if isinstance(first, Tensor) and first.ndim and name not in inputs:
                inputs[name] = first.reshape(-1, first.shape[-1]).to(torch.float32, copy=True)

        with ExitStack() as hooks:
            for name, module in self._module(layer).named_modules(prefix=layer):
                if any(True for _ in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(partial(record, name), with_kwargs=True))
            yield inputs

    def _uncalled_widths(self, layer: str, called: Container[str]) -> set[int]:
        """The row and column counts of the layer's matrices that were not called. Images or an engine may use those."""
        modules = [name for name, _ in self._module(layer).named_modules(prefix=layer) if name not in called]
        shapes = [tuple(matrix.shape) for name in modules for matrix in self._matrices(name).values()]
        prefix = self._prefix_on_disk(layer)
        shapes += [self._steps[name].source.shape for name in self._unused if name.startswith(prefix)]
        return {side for shape in shapes if len(shape) > 1 for side in shape[-2:]}

    def _prefix_on_disk(self, layer: str) -> str:
        """How the names of a layer's weights start, up to its number. transformers may have renamed that part."""
        parameter, _ = next(self._module(layer).named_parameters(prefix=layer))
        weight, *_ = self._weights_of.get(parameter, [f"{layer}."])
        number = f".{layer.rpartition('.')[2]}."
        return weight.partition(number)[0] + number

    def _sharing_an_input(self, inputs: dict[str, Tensor]) -> list[list[str]]:
        """The modules with a matrix, grouped by the values that they were called with."""
        groups: list[list[str]] = []
        for name in filter(self._matrices, inputs):
            same = (group for group in groups if torch.equal(inputs[group[0]], inputs[name]))
            if group := next(same, None):
                group.append(name)
            else:
                groups.append([name])
        return groups

    def _columns(self, reader: str, width: int) -> dict[str, int]:
        """The weights of a module's first matrix, each with its input axis. Empty unless it has `width` inputs."""
        parameter, matrix = next(iter(self._matrices(reader).items()))
        axis = _input_axis(self._module(reader))
        return self._on_disk(parameter, axis) if matrix.shape[axis] == width else {}

    def _guesses(self, maker: str, reader: str, width: int, multiplied: dict[str, int]) -> Iterator[Fold]:
        """Folds with random factors, one for each way in which `maker`'s outputs might be `reader`'s inputs."""
        module, parent = self._module(maker), reader.rpartition(".")[0]
        weight = module._parameters.get("weight")
        if weight is None:
            return
        if weight.shape == (width,):  # a norm
            axis, layouts = -1, [(width, 1)]
        elif weight.ndim == 2 and maker.rpartition(".")[0] == parent:  # a linear of the same attention or MLP
            axis, layouts = _output_axis(module), _channel_layouts(self._module(parent), width)
        else:
            return
        divided = self._on_disk(f"{maker}.weight", axis) | self._on_disk(f"{maker}.bias", -1)
        for channels, head_size in layouts:
            exponents = "".join(random.Random(0).choices(_TRIAL_DIGITS, k=channels))
            fold = Fold(exponents, divided, multiplied, head_size)
            if divided and fold.fits({name: self._steps[name].source.shape for name in fold.weights}):
                yield fold

    def _on_disk(self, parameter: str, axis: int) -> dict[str, int]:
        """The weights that make up a parameter and can be rescaled, each with its axis that matches `axis`."""
        if parameter not in self._weights_of or parameter in self._tied:
            return {}
        shape = self._model.module.get_parameter(parameter).shape
        size, stride = shape[axis], shape[-1] if axis == -2 else 1
        axes = {}
        for name in filter(self._is_rescalable, self._weights_of[parameter]):
            if (where := self._model.places[name].slice) is None:
                continue
            for own in (-1, -2)[: len(where.shape)]:
                if (where.shape[own], where.strides[own]) == (size, stride):
                    axes[name] = own
        return axes

    def _is_rescalable(self, name: str) -> bool:
        """Whether the writer can multiply this weight by factors. It cannot if the source's codes are kept."""
        step = self._steps.get(name)
        return step is not None and isinstance(step.method, Copy | Round) and step.source.dtype in FLOATS

    def _stays_finite(self, layer: str, fold: Fold) -> bool:
        in_f16 = (name for name in self._loaded(layer, fold) if self._steps[name].source.dtype == F16.name)
        return all(self._model.weight(name).abs().max() < _LARGEST_F16 for name in in_f16)

    def _keeps_output(self, layer: str, call: Call, fold: Fold, expected: list[Tensor]) -> bool:
        folds = [fold] * _TRIAL_REPEATS
        smoothing = Smoothing(folds)
        views = {name: self._model.weight(name) for name in self._loaded(layer, fold)}
        for name, view in views.items():
            rescale(view, smoothing.factors(name, view.shape))
        with self._model.smoothed(folds):  # for experts that are read only as they are called
            found = self._run(layer, call)
        for name, view in views.items():
            rescale(view, ChannelFactors(*map(np.reciprocal, smoothing.factors(name, view.shape))))
        return len(found) == len(expected) and all(map(torch.equal, found, expected))

    def _loaded(self, layer: str, fold: Fold) -> list[str]:
        """The fold's weights, except those of experts that are loaded in parts."""
        loaded = set(self._model.plan.layers[layer])
        return [name for name in fold.weights if self._model.places[name].parameters[0] in loaded]

    def _run(self, layer: str, call: Call) -> list[Tensor]:
        """What a layer returns, and what it leaves in its arguments, such as keys and values for later layers."""
        args, kwargs = tree_map_only(Tensor, torch.clone, (call.args, call.kwargs))
        output = self._module(layer)(*args, **kwargs)
        return [leaf for leaf in tree_leaves((output, args, kwargs)) if isinstance(leaf, Tensor)]

    def _matrices(self, module: str) -> dict[str, Tensor]:
        parameters = self._module(module).named_parameters(module, recurse=False)
        return {name: value for name, value in parameters if value.ndim > 1}

    def _module(self, name: str) -> Any:
        return self._model.module.get_submodule(name)


def _input_axis(module: torch.nn.Module) -> int:
    return -2 if isinstance(module, Conv1D) or getattr(module, "is_transposed", False) else -1


def _output_axis(module: torch.nn.Module) -> int:
    return -1 if _input_axis(module) == -2 else -2


def _channel_layouts(block: torch.nn.Module, width: int) -> list[tuple[int, int]]:
    """The channel counts and head sizes that may make `width` columns. Grouped queries share a head of values."""
    groups, head_size = getattr(block, "num_key_value_groups", 1), getattr(block, "head_dim", width)
    if groups > 1 and width % (groups * head_size) == 0:
        return [(width // groups, head_size), (width, 1)]
    return [(width, 1)]
