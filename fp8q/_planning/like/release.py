"""A quantized release, as the steps that would write its layout. Only its headers and config are read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NoReturn

from msgspec import structs

from fp8q._activations import ActivationScale, key_weights, stored_cache_scales
from fp8q._checkpoint.checkpoint import Location, open_folder, read_checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import F32, FLOATS
from fp8q._errors import CheckpointError, LayoutError, UsageError
from fp8q._formats.format import Fault
from fp8q._formats.reading import Model, read_model
from fp8q._formats.registry import COMFYUI_FORMAT, FORMATS
from fp8q._kernels.config import KernelConfig
from fp8q._planning.choices import Choices
from fp8q._planning.dequantization import dense_target
from fp8q._planning.engines.builds import find_builds, join_sets
from fp8q._planning.model.decisions import Decision, survey
from fp8q._planning.plan import Copy, Round, Step
from fp8q._schemes import WHOLE
from fp8q._weights import Module, Quantized, Weight, stored_tensors

_KEPT = "not quantized in the release"
_ANOTHER = "Name another release, or choose a scheme with -s."
_UNWRITTEN_ROLES = {"zeros": "zero points", "g_idx": "reordered groups", "column_scales": "scales for each input"}


def open_release(location: Location) -> "Release":
    checkpoint = replace(read_checkpoint(open_folder(location)), headers_only=True)
    try:
        model = read_model(checkpoint)
        model.require_sound()
    except LayoutError as error:
        raise LayoutError(error.finding, _ANOTHER) from None
    return Release(model)


class Release:
    """The constructor refuses a layout that fp8q cannot write."""

    def __init__(self, model: Model) -> None:
        self.model, self.config, self.label = model, model.checkpoint.config, model.checkpoint.folder.label
        if not (model.format and model.reader and model.quantized):
            raise UsageError(
                f"{self.label}: it is not quantized, so it has no layout to take. Name a quantized release."
            )
        self.format, self.reader = model.format, model.reader
        if self.format.name not in FORMATS:
            self._refuse(f"the {self.format.name} format")
        for weight in model.quantized:
            if unwritable := self._unwritable(weight):
                self._refuse(f"{unwritable}, as in {weight.name}")
        uses = Counter(module.scales.name for module in model.modules)
        if shared := [name for name, count in uses.items() if count > 1]:
            self._refuse(f"a scale that several weights share, such as {shared[0]}")
        self.scales = self._activation_scales()
        [(self.leading_scheme, _)] = Counter(weight.encoding.scheme for weight in model.quantized).most_common(1)

    def decide(self, weights: list[Weight]) -> list[Decision]:
        """The scheme and the fused set of each of the release's weights, whether or not its stacks are rejoined."""
        decisions = survey(weights, self.config)
        if self.format.needs_config:
            join_sets(decisions, find_builds(self.config, decisions))
        return decisions

    def steps(self, decisions: list[Decision], choices: Choices) -> Iterator[Step]:
        """Each weight's step, from a source that has the release's own dtype."""
        for decision in decisions:
            weight = decision.weight
            if isinstance(weight, Tensor):
                reason = decision.keep.reason if decision.keep else _KEPT
                yield Step(weight, dense_target(weight), Copy(), reason, scales=self._scales_of(weight.name))
                continue
            target = structs.replace(weight, modules=[self._unplaced(module) for module in weight.modules])
            scales = self._scales_of(*(module.codes.name for module in weight.modules))
            method = Round(self._kernel_config(weight, choices))
            yield Step(dense_target(weight), target, method, None, decision.joined, scales)

    def _scales_of(self, *tensors: str) -> tuple[ActivationScale, ...]:
        scales = (scale for name in tensors for scale in self.scales.get(name, ()))
        return tuple(scale._replace(tensor=self._as_stored(scale.tensor)) for scale in scales)

    def _unplaced(self, module: Module) -> Module:
        return Module(module.name, {role: self._as_stored(tensor) for role, tensor in module.tensors.items()})

    def _as_stored(self, tensor: Tensor) -> Tensor:
        """A tensor that has no place yet, with the shape in the header. A reader may have given it another."""
        stored = self.model.checkpoint.tensors[tensor.name]
        return Tensor(stored.name, stored.dtype, stored.shape)

    def _kernel_config(self, weight: Quantized, choices: Choices) -> KernelConfig:
        scheme, dtype = weight.encoding.scheme, FLOATS[weight.dtype]
        has_float_scales = scheme.scales == F32
        held_as = FLOATS[weight.modules[0].scales.dtype] if has_float_scales else F32
        if has_float_scales and held_as == F32 and self.format.scales_in_model_dtype:
            held_as = dtype
        return choices.kernel_config(scheme, dtype, held_as, always_pow2=self.reader.declares_pow2_scales)

    def _unwritable(self, weight: Quantized) -> str | None:
        """What fp8q cannot write about a weight, if anything."""
        [module], encoding = weight.modules, weight.encoding
        tensors, scheme = module.tensors, encoding.scheme
        if unwritten := [what for role, what in _UNWRITTEN_ROLES.items() if role in tensors]:
            return unwritten[0]
        if "scales" not in tensors:
            return "codes that have no scale"
        if len(weight.shape) not in (2, 3):
            return "quantized tensors that are not matrices"
        matrices, (rows, columns) = prod(weight.shape[:-2]), weight.stored_sides
        if module.codes.size != matrices * rows * scheme.codes.row_bytes(columns):
            return "rows that are padded to whole words"
        if scheme.block == (WHOLE, WHOLE) and prod(module.scales.shape) < matrices:
            return "one scale for a whole stack of experts"
        if "global_scale" in tensors and tensors["global_scale"].dtype != F32.name:
            return f"global scales in {tensors['global_scale'].dtype}"
        if self.format is COMFYUI_FORMAT and not self._has_own_marker(weight):
            return "another tool's layer settings for ComfyUI"
        return None

    def _has_own_marker(self, weight: Quantized) -> bool:
        marker = weight.modules[0].tensors.get("marker")
        if marker is None or weight.encoding.scheme.name not in self.format.schemes:
            return False
        return marker.size == len(self.format.constant("marker", weight))

    def _activation_scales(self) -> dict[str, list[ActivationScale]]:
        """The scales of inputs and of the KV cache, by the name of the tensor that each is stored beside."""
        tensors, auxiliary = self.model.checkpoint.tensors, set(self.model.auxiliary)
        if not auxiliary:
            return {}
        scales = defaultdict(list)
        for module in self.model.modules:
            if scale := self._input_scale(module.name):
                scales[module.codes.name].append(scale)
        first_tensor = {weight.name: stored_tensors(weight)[0].name for weight in self.model.weights}
        for attention, keys in key_weights(first_tensor).items():
            for scale in stored_cache_scales(tensors, attention):
                if scale.tensor.name in auxiliary:
                    scales[first_tensor[keys]].append(scale)
        # fp8q measures one float for each activation, and has no value for a tensor that two of them share.
        uses = Counter(scale.tensor.name for each in scales.values() for scale in each)
        for tensor in (tensors[name] for name in self.model.auxiliary):
            if uses[tensor.name] != 1 or prod(tensor.shape) != 1 or tensor.dtype not in FLOATS:
                self._refuse(f"{tensor.name}, of shape {list(tensor.shape)}")
        return dict(scales)

    def _input_scale(self, module: str) -> ActivationScale | None:
        try:
            rounding = self.reader.input_rounding(module)
        except Fault as fault:
            raise CheckpointError(f"{self.label}: {fault}. {_ANOTHER}") from None
        return rounding.scale if rounding else None

    def _refuse(self, what: str) -> NoReturn:
        raise UsageError(f"{self.label}: fp8q reads this layout, but does not write {what}. {_ANOTHER}")
