"""How calibration shares a device's memory between one layer's weights, the solver and the activations."""

from collections import Counter
from typing import Any, NamedTuple

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.gptq import working_bytes
from fp8q._inference.placement import token_bytes
from fp8q._inference.streaming import StreamedModel

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}  # enough to keep the device busy
_EXPERT_BATCH_BYTES = {"cpu": 2**27, "cuda": 2**34}  # likewise, for the experts that are solved together
_WEIGHT_COPIES = 3  # the source's values, the rounded ones, and those on their way from the solver


class Budget(NamedTuple):
    batch: int  # windows in a batch
    solver: int  # bytes for a batch of experts
    least: int  # the fewest bytes that the run can do with
    most: int  # an estimate of the most that it uses with these shares


def solver_bytes(rows: int, columns: int) -> int:
    """The most that the statistics and the solver hold in fp32 for one matrix."""
    return 4 * (2 * columns * columns + 3 * rows * columns) + working_bytes(rows, columns)


def share_memory(
    model: StreamedModel, candidates: Candidates, config: Any, windows: int, length: int, room: int
) -> Budget:
    """Fit a text into `room` bytes if that can be done. This sets the model's limit on loaded weights."""
    token = token_bytes(config, length, model.dtype)
    waiting = 2 * windows * length * (token.waiting + _widest_activations(model, candidates) * model.dtype.itemsize)
    running, solver = length * token.running, _largest_solve(candidates)
    model.limit(1)
    least_weights = model.plan.bytes
    least = waiting + max(running, solver) + _WEIGHT_COPIES * least_weights

    spare, device = max(0, room - least), model.device.type
    model.limit(least_weights + spare * 3 // 4 // _WEIGHT_COPIES)
    working = max(running, solver) + spare - _WEIGHT_COPIES * (model.plan.bytes - least_weights)
    batch = max(1, min(_BATCH_TOKENS[device] // length, working // running, windows))
    if any(map(candidates.is_expert, candidates.targets)):
        solver = max(solver, min(_EXPERT_BATCH_BYTES[device], working))
    most = waiting + max(batch * running, solver) + _WEIGHT_COPIES * model.plan.bytes
    return Budget(batch, solver, least, most)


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
    return max(solver_bytes(count, columns) for (_, columns), count in rows.items())
