"""What a release expects of each tensor that is passed in. It is worked out once, and kept between calls."""

import os
from collections import Counter
from collections.abc import Hashable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from fp8q._checkpoint.checkpoint import Location, is_hub_id
from fp8q._errors import CheckpointError, UsageError
from fp8q._in_memory.weights import WeightQuantizer
from fp8q._inference.state_dict import torch_dtype
from fp8q._planning.choices import parse_choices
from fp8q._planning.dequantization import dense_target
from fp8q._planning.like.matching import find_embedding, is_head, is_rebuilt
from fp8q._planning.like.release import Release, open_release
from fp8q._planning.plan import Round, Step
from fp8q._weights import Quantized, Weight

if TYPE_CHECKING:
    from fp8q._in_memory.parameters import Parameter

_DECIDING = (".json", ".safetensors")  # the files that decide a layout


class Expected(NamedTuple):
    """One of the release's weights."""

    weight: Weight
    dtype: torch.dtype  # of the unquantized weight
    quantizer: WeightQuantizer | None  # None if it is kept
    fused_set: str


class ReleaseLayout:
    def __init__(self, release: Release) -> None:
        if scales := next(iter(release.scales.values()), None):
            raise UsageError(
                f"{release.label}: it stores activation scales, such as {scales[0].tensor.name}, and only a run of the "
                "model can measure those. Use `fp8q quantize --like`, or a release with dynamic activations."
            )
        self.release = release
        weights = release.model.weights
        steps = list(release.steps(release.decide(weights), parse_choices({})))
        self.expected = {step.target.name: self._expect(step) for step in steps}
        self.set_sizes = Counter(each.fused_set for each in self.expected.values() if each.quantizer)
        self.head = next(filter(is_head, self.expected), None)
        # A release may store its tied head, which a model's parameters list only as the embedding.
        embedding = find_embedding(weights) if self.head and release.config.ties_head else None
        self.tied_embedding = embedding.name if embedding else None

    def leaves_out(self, name: str) -> bool:
        """Whether a tensor that the release lacks is one that its loaders do not need."""
        if is_head(name):
            return self.head is None and self.release.config.may_tie_head
        return is_rebuilt(name)

    @cached_property
    def parameters(self) -> dict[str, "Parameter"]:
        """What transformers calls the release's weights. It is asked only once a name is not the release's own."""
        try:
            from fp8q._in_memory.parameters import find_parameters

            return find_parameters(self.release)
        except (ImportError, CheckpointError):  # then the names cannot have come from transformers 5
            return {}

    def _expect(self, step: Step) -> Expected:
        target, quantizer = step.target, None
        if isinstance(target, Quantized) and isinstance(step.method, Round):
            quantizer = WeightQuantizer(target, step.method.config, self.release.format)
        return Expected(target, torch_dtype(dense_target(target)), quantizer, step.fused_set)


def find_layout(like: Location) -> ReleaseLayout:
    """A local release is read again once any of its files has changed. A Hub id stays at the commit that it had."""
    return _read_layout(like if isinstance(like, str) else Path(like), _identity(like))


@lru_cache(maxsize=4)  # a large model's layout takes hundreds of megabytes
def _read_layout(like: str | Path, identity: Hashable) -> ReleaseLayout:
    return ReleaseLayout(open_release(like))


def _identity(like: Location) -> Hashable:
    """A value that changes when the release may have."""
    if is_hub_id(like):
        from huggingface_hub import constants

        return constants.ENDPOINT
    path = Path(os.path.expanduser(like))
    files = [file for file in path.iterdir() if file.suffix in _DECIDING] if path.is_dir() else [path]
    stats = {file: file.stat() for file in files if file.is_file()}
    return frozenset((file, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items())
