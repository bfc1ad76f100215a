"""From the names that a running model gives its tensors to those that the release stores."""

import difflib
import re

from torch import Tensor

from fp8q._errors import UsageError
from fp8q._in_memory.layout import ReleaseLayout
from fp8q._in_memory.stacks import Unstacker
from fp8q._in_memory.weights import Pair

# What DDP, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(r"^module\.|\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_MOST_COMPARED = 2000  # difflib is slow


class Renamer:
    """It serves one pass, since a stack may have to wait for the next."""

    def __init__(self, layout: ReleaseLayout) -> None:
        self._layout = layout
        self._unstacker = Unstacker(layout.expected, layout.release.config)

    def as_released(self, name: str, tensor: Tensor) -> list[Pair]:
        """The release's weights that a tensor holds: one, many for a stack, or none if the release leaves it out."""
        if name in self._layout.expected:
            return [(name, tensor)]
        if self._unstacker.takes(name):
            return self._unstacker.split(name, tensor)
        if self._layout.leaves_out(name):
            return []
        if _WRAPPERS.search(name):
            return self.as_released(_WRAPPERS.sub("", name, count=1), tensor)
        if parameter := self._layout.parameters.get(name):
            return [pair for saved in parameter.as_saved(tensor) for pair in self.as_released(*saved)]
        raise UsageError(f"{self._layout.release.label} has no tensor {name}. {self._remedy(name)}")

    def _remedy(self, name: str) -> str:
        names = list(self._layout.expected)
        same_ending = [known for known in names if name.endswith(f".{known}") or known.endswith(f".{name}")]
        nearest = same_ending or difflib.get_close_matches(name, names[:_MOST_COMPARED], n=1)
        return "Pass the names that a saved checkpoint has" + (f", such as {nearest[0]}." if nearest else ".")
