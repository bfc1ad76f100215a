"""`fp8q.quantize_tensors`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import torch

from fp8q._checkpoint.checkpoint import Location
from fp8q._errors import ArgumentError, only_own_errors
from fp8q._in_memory.layout import find_layout
from fp8q._in_memory.stream import StreamQuantizer, check_pair


def quantize_tensors(
    named_tensors: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    like: Location,
    *,
    allow_missing_mtp: bool = False,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the (name, tensor) pairs that `fp8q quantize --like` would write for these weights.

    The pairs may come in any order and on any device. They are read one at a time, and a fused set's results are
    yielded as soon as its last member has come. CUDA tensors are quantized on the current stream, with no wait.
    Names may be those of a saved checkpoint, or those of a transformers model's `state_dict()`.
    """
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if not isinstance(pairs, Iterable):
        raise ArgumentError(f"named_tensors must be a dict, or (name, tensor) pairs, not a {type(pairs).__name__}.")
    if hasattr(named_tensors, "__getitem__"):  # a container can be read twice, so a wrong one is refused at once
        for pair in islice(pairs, 1):
            check_pair(pair)
    return _results(pairs, StreamQuantizer(find_layout(like), allow_missing_mtp))


def _results(pairs: Iterable[object], quantizer: StreamQuantizer) -> Iterator[tuple[str, torch.Tensor]]:
    for pair in pairs:  # what the caller's iterator raises is the caller's own, and passes through
        with only_own_errors():
            complete = quantizer.add(pair)
        yield from complete
    with only_own_errors():
        complete = quantizer.finish()
    yield from complete
