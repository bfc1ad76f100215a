"""Scales that decode to the right weights, or decode none, and that would still mislead a loader."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

import numpy as np

from fp8q._checkpoint.folder import Folder, unreadable
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._executor.packing import as_floats
from fp8q._formats.reading import Model
from fp8q._kernels.interface import Floats
from fp8q._planning.model.names import fused_name
from fp8q._text import counted, listed


def check_scales(output: Model, source: Model) -> list[str]:
    """The problems with an output's activation, KV cache and global scales, and with scales that its config limits."""
    parameters = {weight.name for weight in source.weights}
    return [*check_activation_scales(output, parameters), *_not_shared(output), *_not_powers_of_two(output)]


def check_activation_scales(output: Model, parameters: Container[str] = ()) -> list[str]:
    """The problems with the scales of inputs and of the KV cache. `parameters` are the model's own, and no scales."""
    return [*_not_positive(output, parameters), *_inputs_not_shared(output)]


def _not_positive(output: Model, parameters: Container[str]) -> Iterator[str]:
    names = [name for name in output.auxiliary if name.endswith("_scale") and name not in parameters]
    for tensor, values in read_floats(output.checkpoint.folder, (output.checkpoint.tensors[name] for name in names)):
        if (wrong := values[~(np.isfinite(values) & (values > 0))]).size:
            yield f"{tensor.name} holds {wrong[0]:g}, but a scale must be finite and positive."


def _not_shared(output: Model) -> Iterator[str]:
    if not (output.format and output.format.needs_config):
        return
    modules = (module for module in output.modules if len(module.codes.shape) == 2)  # a whole stack is in no fused set
    scales = [scale for module in modules if (scale := module.tensors.get("global_scale"))]
    for name in _sets_that_differ(output.checkpoint.folder, scales):
        yield f"The members of the fused set {name} have different global scales, but engines apply one to them all."


def _inputs_not_shared(output: Model) -> Iterator[str]:
    """Engines take a set's largest. That clips inputs where the scale divides, and vLLM refuses it in experts."""
    names = [
        name
        for name in output.auxiliary
        if name.endswith(".input_global_scale") or (name.endswith(".input_scale") and ".experts." in name)
    ]
    for name in _sets_that_differ(output.checkpoint.folder, [output.checkpoint.tensors[name] for name in names]):
        yield f"The members of the fused set {name} have different input scales, but engines apply one to them all."


def _sets_that_differ(folder: Folder, scales: Iterable[Tensor]) -> list[str]:
    """The fused sets whose modules do not all have the same value for these scales."""
    distinct = defaultdict(set)
    for tensor, values in read_floats(folder, scales):
        distinct[fused_name(tensor.name.rpartition(".")[0])].add(values.tobytes())
    return [name for name, found in distinct.items() if len(found) > 1]


def _not_powers_of_two(output: Model) -> Iterator[str]:
    if not (output.reader and output.reader.declares_pow2_scales):
        return
    read = read_floats(output.checkpoint.folder, (module.scales for module in output.modules))
    if names := [tensor.name for tensor, values in read if (np.frexp(values[values != 0])[0] != 0.5).any()]:
        yield (
            f"config.json says that the scales are powers of two, and loaders round them to that, but in "
            f"{counted(len(names), 'tensor')} they are not: {listed(names)}."
        )


def read_floats(folder: Folder, tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Floats]]:
    """The values of those of these small tensors that hold floats."""
    by_file = defaultdict(list)
    for tensor in tensors:
        if tensor.dtype in FLOATS:
            by_file[tensor.file].append(tensor)
    for name, members in by_file.items():
        path = folder.path(name)
        try:
            with open(path, "rb") as file:
                for tensor in members:
                    file.seek(tensor.offset)
                    yield tensor, as_floats(np.frombuffer(file.read(tensor.size), np.uint8), tensor.dtype)
        except OSError as error:
            raise unreadable(path, error) from None
