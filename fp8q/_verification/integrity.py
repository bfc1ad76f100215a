"""An output's bytes against the checksums in its manifest."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from operator import attrgetter

from fp8q._checkpoint.folder import Folder
from fp8q._checkpoint.header import Tensor
from fp8q._executor.executor import Advance, Executor, waves
from fp8q._executor.job import Job, take_results
from fp8q._executor.specs import checksum_specs
from fp8q._output.manifest import Extent, Manifest


class Integrity:
    def __init__(self, folder: Folder, manifest: Manifest | None) -> None:
        self._folder = folder
        self._listed = manifest.sizes if manifest else {}
        self._extents = manifest.extents if manifest else []
        self.files = [name for name, size in self._listed.items() if folder.sizes.get(name) == size]
        self.size = sum(self._listed[name] for name in self.files)
        self.problems: list[str] = []
        self.checked = 0

    def check(self, executor: Executor, measured: Collection[Extent], advance: Advance | None) -> set[str]:
        """Returns the damaged tensors' stored names. `measured` has been read already, and need not be again."""
        self._check_listing()
        whole = set(self.files)
        unread: dict[str, list[Extent]] = defaultdict(list)
        for extent in (extent for extent in self._extents if extent.file in whole):
            self.checked += 1
            if extent not in measured:
                unread[extent.file].append(extent)
        damaged = []
        for wave in waves([sorted(extents, key=attrgetter("offset")) for extents in unread.values()]):
            queues = [self._jobs(extents) for extents in wave]
            executor.run(queues, advance)
            for extents, queue in zip(wave, queues, strict=True):
                found = reversed([outcome.extents[0].checksum for _, outcome in take_results(queue)])
                damaged += [
                    extent for extent, checksum in zip(extents, found, strict=True) if checksum != extent.checksum
                ]
        self.problems += [f"{self._describe(extent)} is damaged or edited: its checksum differs." for extent in damaged]
        return {extent.name for extent in damaged}

    def _jobs(self, extents: list[Extent]) -> list[Job]:
        specs, jobs = cache(partial(checksum_specs, self._folder)), []
        for name, file, offset, size, piece_bytes, matrices, _ in extents:
            tensor = Tensor(name, "U8", (size,), file, offset)
            jobs += [Job(spec, tensor, tensor) for spec in specs(size, matrices, piece_bytes)]
        return jobs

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
