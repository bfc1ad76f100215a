"""What the user is told of the weights that calibration could not treat as usual."""

from collections.abc import Iterator

from fp8q._calibration.candidates import Candidates
from fp8q._calibration.store import WeightSummary
from fp8q._planning.model.names import listed_patterns
from fp8q._planning.plan import Round, Step
from fp8q._text import counted, listed


def about_outcomes(steps: list[Step], candidates: Candidates, calibrated: dict[str, WeightSummary]) -> Iterator[str]:
    """Notices of the weights that got more damping, or the plain search. The latter still have `Round` steps."""
    plain = [step.target.name for step in steps if isinstance(step.method, Round)]
    experts = set(filter(candidates.is_expert, candidates.targets))
    partly_plain = [name for name, summary in calibrated.items() if summary.plain]
    if idle := [name for name in plain if name in experts] + partly_plain:
        yield (
            f"No token reached some experts, so all or part of {counted(len(idle), 'tensor')} got the plain scale "
            f"search: {listed_patterns(idle)}. A longer and more varied text reaches more experts."
        )
    if unreached := [name for name in plain if name not in experts]:
        yield (
            f"{counted(len(unreached), 'tensor')} got the plain scale search, because text does not reach them or "
            f"gives them only zeros, or their scheme cannot be calibrated: {listed_patterns(unreached)}."
        )
    if damped := [name for name, summary in calibrated.items() if summary.damped]:
        yield (
            f"{counted(len(damped), 'tensor')} got more damping, for a singular Hessian or for a few input columns "
            f"that dwarf the rest: {listed(damped)}."
        )
