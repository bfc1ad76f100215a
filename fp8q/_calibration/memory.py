"""How calibration shares a device's memory between one layer's weights, the solver and the activations."""

from collections import Counter
from typing import NamedTuple

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.gptq import working_bytes
from fp8q._inference.placement import token_bytes
from fp8q._inference.streaming import StreamedModel

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}  # enough to keep the device busy
_EXPERT_BATCH_BYTES = {"cpu": 2**27, "cuda": 2**34}  # likewise, for the experts that are solved together
_WEIGHT_COPIES = 3  # the source's values, the rounded ones, and those on their way from the solver
_READ_COPIES = 2  # of a layer with nothing to round, such as the embedding: as it is read, and as the model holds it


class Budget(NamedTuple):
    batch: int  # windows in a batch
    solver: int  # bytes for a batch of experts
    least: int  # the fewest bytes that the run can do with
    most: int  # an estimate of the most that it uses with these shares


def solver_bytes(rows: int, columns: int) -> int:
    """The most that the statistics and the solver hold in fp32 for one matrix."""
    return 4 * (2 * columns * columns + 3 * rows * columns) + working_bytes(rows, columns)


def share_memory(model: StreamedModel, candidates: Candidates, windows: int, length: int, room: int) -> Budget:
    """Fit a text into `room` bytes if that can be done. This sets the model's limit on loaded weights."""
    # A run stops before the head, so it makes no logits.
    token = token_bytes(model.module.config, length, model.dtype, makes_logits=candidates.head is None)
    tokens = 2 * windows * length  # in the source and in the quantized model
    between_layers = tokens * token.waiting
    paused = between_layers + tokens * _widest_activations(model, candidates) * model.dtype.itemsize
    running, solver = length * token.running, _largest_solve(candidates)

    def needed(working: int) -> int:
        """The most bytes at any time, if running or solving takes `working` bytes."""
        rounded, others = _largest_layers(model, candidates)
        while_rounding = paused + working + _WEIGHT_COPIES * rounded
        return max(while_rounding, between_layers + running + _READ_COPIES * others)

    model.limit(1)
    least_working = max(running, solver)
    least, least_weights = needed(least_working), _largest_layers(model, candidates).rounded

    # Three quarters of what is left go to weights, which saves taking experts in parts, and lets layers be read ahead.
    spare, device = max(0, room - paused - least_working - _WEIGHT_COPIES * least_weights), model.device.type
    model.limit(least_weights + spare * 3 // 4 // _WEIGHT_COPIES)
    working = least_working + spare - _WEIGHT_COPIES * (_largest_layers(model, candidates).rounded - least_weights)
    batch = max(1, min(_BATCH_TOKENS[device] // length, working // running, windows))
    if any(map(candidates.is_expert, candidates.targets)):
        solver = max(solver, min(_EXPERT_BATCH_BYTES[device], working))
    return Budget(batch, solver, least, most=needed(max(batch * running, solver)))


class _LayerBytes(NamedTuple):
    rounded: int  # the most that is loaded during a layer that has weights to round
    others: int  # and during any other


def _largest_layers(model: StreamedModel, candidates: Candidates) -> _LayerBytes:
    loaded = model.plan.loaded
    return _LayerBytes(
        rounded=max((loaded[layer] for layer in candidates.layers), default=0),
        others=max((size for layer, size in loaded.items() if layer not in candidates.layers), default=0),
    )


def _widest_activations(model: StreamedModel, candidates: Candidates) -> int:
    """The most values for each token that a paused pass holds: one linear's input, and another linear's output."""
    targets = [target for target in candidates.targets.values() if target.name in model.places]
    linears = [target for target in targets if not candidates.is_expert(target.name)]
    outputs = [t.stored_sides[0] for t in linears if model.places[t.name].module != candidates.head]
    return max(outputs, default=0) + max((target.inputs for target in targets), default=0)


def _largest_solve(candidates: Candidates) -> int:
    rows: Counter[tuple[tuple[str, ...], int]] = Counter()
    for name, target in candidates.targets.items():
        rows[candidates.fused_set(name), target.inputs] += target.stored_sides[0]
    return max((solver_bytes(count, columns) for (_, columns), count in rows.items()), default=0)
