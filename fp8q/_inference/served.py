"""A quantized model as engines serve it: with its activations and its KV cache rounded as its config asks."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from fp8q._activations import ActivationScale, InputRounding, key_weights, stored_cache_scales
from fp8q._checkpoint.header import Tensor as StoredTensor
from fp8q._errors import CheckpointError
from fp8q._executor.executor import Executor
from fp8q._formats.format import Fault
from fp8q._formats.reading import Model
from fp8q._inference.fake_quantize import fake_quantize, fake_quantize_asymmetric
from fp8q._inference.kv_cache import intercept_cache
from fp8q._inference.matmuls import MatmulHook
from fp8q._inference.residency import Matrices
from fp8q._inference.state_dict import read_weights
from fp8q._inference.streaming import StreamedModel
from fp8q._planning.model.experts import restack
from fp8q._schemes import FP8_TENSOR
from fp8q._text import listed
from fp8q._weights import Quantized

ACTIVATIONS, KV_CACHE = "activations", "KV cache"


class Serving:
    """The constructor reads only the config. `attach` reads the stored scales, and has a model round with them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs: dict[str, list[InputRounding]] = defaultdict(list)  # by weight: one for each of its modules
        self._key_weights: dict[str, str] = {}  # by attention module
        self._cache_scales: dict[str, tuple[ActivationScale, ...]] = {}  # by attention module
        self._notices = [*self._find_inputs(), *self._find_cache()]
        self._by_parameter: dict[str, tuple[InputRounding, Tensor | None, Tensor | None]] = {}
        self._values: dict[str, Tensor] = {}  # of the stored scales and zero points
        self._rounded: set[str] = set()

    @property
    def rounds_anything(self) -> bool:
        return bool(self._inputs or self._key_weights)

    @property
    def rounded(self) -> list[str]:
        """What the model has rounded so far."""
        return [kind for kind in (ACTIVATIONS, KV_CACHE) if kind in self._rounded]

    def notices(self) -> Iterator[str]:
        """What the served figures leave out or assume. Call this after the model has run."""
        yield from self._notices
        if (reader := self._model.reader) and reader.declares_cache_scales and KV_CACHE not in self._rounded:
            yield (
                "config.json asks for a quantized KV cache, which the served figures leave out: fp8q simulates only "
                "an FP8 cache of ordinary keys and values."
            )
        if any(each.scheme.codes.bits == 4 for roundings in self._inputs.values() for each in roundings):
            yield "The served figures are for a GPU with FP4 arithmetic. Older GPUs leave activations in 16 bits."

    def attach(self, streamed: StreamedModel) -> None:
        self._values = {name: value.to(streamed.device) for name, value in self._read_values()}
        by_parameter: dict[str, list[InputRounding]] = defaultdict(list)
        for weight, roundings in self._inputs.items():
            if place := streamed.places.get(weight):
                for parameter in place.parameters:
                    by_parameter[parameter] += roundings
        for parameter, roundings in by_parameter.items():
            # Engines run all the experts of a layer with the largest of their scales.
            scales = [self._multiplier(each.scale) for each in roundings if each.scale]
            scale = torch.cat([each.flatten() for each in scales]).amax() if scales else None
            stored = self._zero_point(roundings[0])
            zero_point = self._values[stored.name].flatten()[0] if stored else None
            self._by_parameter[parameter] = (roundings[0], scale, zero_point)
        streamed.interceptor = MatmulHook(streamed, replace=self._round_inputs)
        intercept_cache(streamed, self._key_weights, self._round_cache)

    def _find_inputs(self) -> Iterator[str]:
        """Note how each weight's inputs are rounded, and yield notices."""
        reader, unknown, unscaled = self._model.reader, [], []
        for weight in restack(self._model.weights, self._model.checkpoint.config):
            if not (reader and isinstance(weight, Quantized)):
                continue
            for module in weight.modules:
                try:
                    rounding = reader.input_rounding(module.name)
                except Fault:
                    unknown.append(module.name)
                    continue
                if rounding:
                    self._inputs[weight.name].append(rounding)
                    if rounding.scale is None and reader.input_scale_names(module.name):
                        unscaled.append(module.name)
        if unknown:
            yield f"Warning: the served figures leave out an unknown rounding of the inputs of {listed(unknown)}."
        if unscaled:
            yield (
                "Warning: config.json asks for stored input scales that are missing, so the served figures use "
                f"computed ones and engines may do far worse: {listed(unscaled)}."
            )

    def _find_cache(self) -> Iterator[str]:
        """Note which attention modules have an FP8 cache, and with which scales. Yields notices."""
        checkpoint, reader = self._model.checkpoint, self._model.reader
        if not (reader and reader.declares_fp8_cache):
            return
        found = key_weights(weight.name for weight in self._model.weights)
        stored = {attention: stored_cache_scales(checkpoint.tensors, attention) for attention in found}
        self._cache_scales = {attention: scales for attention, scales in stored.items() if scales}
        self._key_weights = {attention: found[attention] for attention in self._cache_scales or found}
        if found and not self._cache_scales:
            yield "The checkpoint has no scales for its KV cache, so the served figures use 1.0, as engines do."
        if any(f"{attention}.q_scale" in checkpoint.tensors for attention in found):
            yield "Warning: the checkpoint has scales for attention queries, which the served figures do not round."

    def _zero_point(self, rounding: InputRounding) -> StoredTensor | None:
        if rounding.symmetric or rounding.scale is None:
            return None
        return self._model.checkpoint.tensors.get(f"{rounding.scale.module}.input_zero_point")

    def _read_values(self) -> Iterator[tuple[str, Tensor]]:
        roundings = [each for roundings in self._inputs.values() for each in roundings]
        scales = [each.scale for each in roundings if each.scale]
        scales += [scale for pair in self._cache_scales.values() for scale in pair]
        tensors = {scale.tensor.name: scale.tensor for scale in scales}
        zero_points = list(filter(None, map(self._zero_point, roundings)))
        folder = self._model.checkpoint.folder
        for name, value in read_weights(folder, [*tensors.values(), *zero_points], None, Executor("cpu")):
            value = value.float()
            if name in tensors and not (value.isfinite() & (value > 0)).all():
                raise CheckpointError(
                    f"{folder.label}: {name} is not finite and positive, so engines would compute garbage. "
                    "Fetch or make the checkpoint again."
                )
            yield name, value

    def _multiplier(self, scale: ActivationScale) -> Tensor:
        value = self._values[scale.tensor.name]
        return value.reciprocal() if scale.divides else value

    def _round_inputs(self, matrices: Matrices, inputs: Tensor) -> Tensor:
        if matrices.parameter not in self._by_parameter:
            return inputs
        self._rounded.add(ACTIVATIONS)
        rounding, scale, zero_point = self._by_parameter[matrices.parameter]
        if rounding.symmetric:
            return fake_quantize(inputs, rounding.scheme, scale)
        return fake_quantize_asymmetric(inputs, rounding.scheme, scale, zero_point)

    def _round_cache(self, attention: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [windows, heads, tokens, columns]. A scale is one number, or one for each head."""
        self._rounded.add(KV_CACHE)
        scales = {scale.of: self._multiplier(scale).view(-1, 1, 1) for scale in self._cache_scales.get(attention, ())}
        one = torch.ones((), dtype=torch.float32, device=keys.device)
        return (
            fake_quantize(keys, FP8_TENSOR, scales.get("keys", one)),
            fake_quantize(values, FP8_TENSOR, scales.get("values", one)),
        )
