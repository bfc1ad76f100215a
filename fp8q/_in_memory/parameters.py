"""The parameters of a transformers model, as the weights that its checkpoint stores.

transformers renames some models as it loads them, and stacks their experts. Its own rules say how to undo that.
"""

from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from fp8q._errors import UsageError
from fp8q._in_memory.weights import Pair
from fp8q._inference.architecture import Architecture, read_config
from fp8q._inference.skeleton import build_skeleton
from fp8q._inference.transformers_extra import TRANSFORMERS_LOCK, failing_clearly
from fp8q._inference.weight_map import Slice, WeightMap
from fp8q._planning.like.release import Release
from fp8q._planning.model.experts import restack


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    slices: dict[str, Slice | None]  # by weight; empty if it is tied to a parameter that is stored in its place

    def as_saved(self, tensor: Tensor) -> list[Pair]:
        if tensor.shape != self.shape:
            raise UsageError(
                f"{self.name} has the shape {list(tensor.shape)}, but {list(self.shape)} in the release's model. "
                "Pass whole tensors, of a model with the release's architecture."
            )
        whole, pairs = tensor.contiguous(), []
        for weight, place in self.slices.items():
            if place is None:
                raise UsageError(f"transformers rearranges {weight} to make {self.name}. Pass it as it is saved.")
            pairs.append((weight, place.of(whole)))
        return pairs


def find_parameters(release: Release) -> dict[str, Parameter]:
    """By name in the model's `state_dict()`. Empty if transformers has no class for the release."""
    with TRANSFORMERS_LOCK, failing_clearly(release.label, "build"):
        model_class = getattr(transformers, release.config.architecture or "", None)
        if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
            return {}
        config = read_config(release.model.checkpoint)
        model = build_skeleton(Architecture(model_class, config, tokenizer=None), torch.bfloat16)
        weight_map = WeightMap(model, restack(release.model.weights, release.config))

    unfit = set(weight_map.unfit)
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items() if name not in unfit}
    parameters = {name: Parameter(name, shape, {}) for name, shape in shapes.items()}
    for weight, place in weight_map.places.items():
        for name in parameters.keys() & place.parameters:
            parameters[name].slices[weight] = place.slice
    return parameters
