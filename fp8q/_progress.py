"""How the code that does the work reports its progress. The commands decide how that is shown."""

from collections.abc import Callable
from contextlib import AbstractContextManager

Advance = Callable[[int], object]  # is told of each amount that is done
Progress = Callable[[str, int, str], AbstractContextManager[Advance]]  # opens a bar, given its label, total and unit
