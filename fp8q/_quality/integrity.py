"""An output's bytes against the checksums in its manifest."""

from collections import defaultdict
from collections.abc import Collection

from fp8q._checkpoint.folder import Folder
from fp8q._checkpoint.manifest import Extent, Manifest
from fp8q._engine.engine import Engine, waves
from fp8q._engine.job import outcomes
from fp8q._engine.jobs import checksum_jobs


class Integrity:
    def __init__(self, folder: Folder, manifest: Manifest | None) -> None:
        self._folder = folder
        self._listed = manifest.sizes if manifest else {}
        self._extents = manifest.extents if manifest else []
        self.files = [name for name, size in self._listed.items() if folder.sizes.get(name) == size]
        self.size = sum(self._listed[name] for name in self.files)
        self.problems: list[str] = []
        self.checked = 0

    def check(self, engine: Engine, measured: Collection[Extent]) -> set[str]:
        """Returns the damaged tensors' stored names. `measured` has been read already, and need not be again."""
        self._check_listing()
        whole = set(self.files)
        unread: dict[str, list[Extent]] = defaultdict(list)
        for extent in (extent for extent in self._extents if extent.file in whole):
            self.checked += 1
            if extent not in measured:
                unread[extent.file].append(extent)
        damaged = set()
        for wave in waves(list(unread)):
            # Names come from a stranger's manifest and may repeat, so a job is named by its place.
            places = {f"{e.name} at {e.file}:{e.offset}": e for name in wave for e in sorted(unread[name], key=_offset)}
            jobs = {name: [] for name in wave}  # type: ignore[var-annotated]
            for place, extent in places.items():
                jobs[extent.file] += checksum_jobs(self._folder, extent._replace(name=place))
            engine.run(list(jobs.values()))
            for place, outcome in outcomes(job for queue in jobs.values() for job in queue).items():
                if outcome.extents[0].checksum != places[place].checksum:
                    damaged.add(places[place].name)
                    self.problems.append(f"{self._describe(places[place])} is damaged or edited: its checksum differs.")
        return damaged

    def _check_listing(self) -> None:
        found = self._folder.sizes
        for name, size in self._listed.items():
            if name not in found:
                self.problems.append(f"{name} is missing. Download or copy it again.")
            elif found[name] != size:
                self.problems.append(f"{name} is damaged or edited: it has {found[name]:,} bytes, not {size:,}.")
        for name in found if self._listed else ():
            if name not in self._listed and "/" not in name and name[0] != "." and ".safetensors" in name:
                self.problems.append(f"{name} is not part of this output, and a loader may pick it up. Remove it.")

    def _describe(self, extent: Extent) -> str:
        if extent.offset:
            return f"Tensor {extent.name} in {extent.file}"
        return extent.file if extent.size == self._listed[extent.file] else f"The header of {extent.file}"


def _offset(extent: Extent) -> int:
    return extent.offset
