"""A single file that a command writes: checked before the work, and published whole after it."""

import os
from collections.abc import Callable
from pathlib import Path

from fp8q._checkpoint.checkpoint import Location
from fp8q._checkpoint.disk import absolute, unwritable
from fp8q._checkpoint.folder import Folder, LocalFolder
from fp8q._errors import OutputError


class Destination:
    def __init__(self, location: Location, follow_link: bool = True) -> None:
        """Without `follow_link`, a link of this name is replaced, and the file that it leads to is left alone."""
        self.label = os.fspath(location)
        given = absolute(Path(os.path.expanduser(location)))
        self.path = Path(os.path.realpath(given)) if follow_link else given
        if self.label.endswith(os.sep) or (os.path.exists(self.path) and not os.path.isfile(self.path)):
            raise OutputError(f"{self.label}: it is a folder or a device. Give the name of a file to write.")
        if not os.path.isdir(self.path.parent):
            raise OutputError(f"{self.label}: its folder does not exist. Create it, or choose another place.")
        self._write_draft(b"", Path.unlink)
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise OutputError(f"{self.label}: it is read-only. Make it writable, or remove it.")

    def lies_in(self, folder: Folder) -> bool:
        """Whether this is one of the folder's files, under any name."""
        if not (isinstance(folder, LocalFolder) and self.path.exists()):
            return False
        return any(path.exists() and path.samefile(self.path) for path in map(folder.path, folder.sizes))

    def write(self, content: bytes) -> None:
        self._write_draft(content, lambda draft: draft.replace(self.path))

    def _write_draft(self, content: bytes, finish: Callable[[Path], object]) -> None:
        draft = self.path.with_name(f".fp8q-{os.urandom(8).hex()}.part")
        try:
            with open(draft, "xb") as file:
                try:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                    finish(draft)
                finally:
                    draft.unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(self.label, error) from None
