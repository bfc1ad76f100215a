"""An output's bytes against the checksums in its manifest."""

from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from operator import attrgetter

from fp8q._checkpoint.folder import Folder
from fp8q._checkpoint.header import Tensor
from fp8q._executor.executor import Executor, waves
from fp8q._executor.job import Job, take_results
from fp8q._executor.specs import checksum_specs
from fp8q._output.manifest import Extent, Manifest
from fp8q._progress import Advance

# No loader reads the model card, and people are expected to write their own.
MODEL_CARDS = ("readme.md", "model_card.md", "modelcard.md")


class Integrity:
    """Call `check`, then read `problems`, `notices` and `checked`. With no manifest it checks nothing."""

    def __init__(self, folder: Folder, manifest: Manifest | None) -> None:
        self._folder = folder
        self._listed = manifest.sizes if manifest else {}
        self._extents = manifest.extents if manifest else []
        self.files = [name for name, size in self._listed.items() if folder.sizes.get(name) == size]
        self.size = sum(self._listed[name] for name in self.files)
        self.faults: list[tuple[str, str]] = []  # each file that has a problem, with that problem
        self.notices: list[str] = []
        self.checked = 0

    @property
    def problems(self) -> list[str]:
        return [problem for _, problem in self.faults]

    def check(self, executor: Executor, measured: Collection[Extent], advance: Advance | None) -> set[str]:
        """Return the stored names of what is damaged. An extent that is in `measured` need not be read again."""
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
                results = reversed(list(take_results(queue)))
                for extent, (_, result) in zip(extents, results, strict=True):
                    if result.extents[0].checksum != extent.checksum:
                        damaged.append(extent)
        for extent in damaged:
            self._note_change(extent.file, f"{self._describe(extent)} is damaged or edited: its checksum differs.")
        return {extent.name for extent in damaged}

    def _jobs(self, extents: list[Extent]) -> list[Job]:
        specs, jobs = cache(partial(checksum_specs, self._folder)), []
        for extent in extents:
            tensor = Tensor(extent.name, "U8", (extent.size,), extent.file, extent.offset)
            jobs += [Job(spec, tensor, tensor) for spec in specs(extent.size, extent.matrices, extent.piece_bytes)]
        return jobs

    def _check_listing(self) -> None:
        found = self._folder.sizes
        for name, size in self._listed.items():
            if name not in found:
                self.faults.append((name, f"{name} is missing. Download or copy it again."))
            elif found[name] != size:
                self._note_change(name, f"{name} is damaged or edited: it has {found[name]:,} bytes, not {size:,}.")
        if not self._listed:
            return
        for name in found:
            loadable = ".safetensors" in name and "/" not in name and not name.startswith(".")
            if loadable and name not in self._listed:
                problem = f"{name} is not part of this output, and a loader may pick it up. Remove it."
                self.faults.append((name, problem))

    def _note_change(self, file: str, problem: str) -> None:
        if file.lower() in MODEL_CARDS:
            self.notices.append(f"{file} was changed by fp8q card or by hand. That does not affect the model.")
        else:
            self.faults.append((file, problem))

    def _describe(self, extent: Extent) -> str:
        if extent.offset:
            return f"Tensor {extent.name} in {extent.file}"
        return extent.file if extent.size == self._listed[extent.file] else f"The header of {extent.file}"
