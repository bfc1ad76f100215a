"""What an output's manifest, or else its config, says of how it was made from the model that it is compared with."""

from typing import NamedTuple

from fp8q._executor.smoothing import Smoothing
from fp8q._formats.awq import AutoAwq
from fp8q._formats.reading import Model
from fp8q._output.manifest import Entry, Manifest
from fp8q._output.manifest_reading import recorded_smoothing
from fp8q._planning.plan import Gptq, Repack
from fp8q._verification.limits import REQUANTIZED, recorded_method
from fp8q._weights import Weight


class Record(NamedTuple):
    method: str | None = None  # whose limits apply
    sqnr_db: float | None = None  # as `quantize` measured it


class Provenance:
    """A requantized output may be compared with an earlier model than its source, such as the unquantized one."""

    def __init__(self, source: Model, output: Model, manifest: Manifest | None) -> None:
        self._source, self._output, self._manifest = source, output, manifest
        self._source_format = manifest.options.get("source_format") if manifest else None
        self._entries = {entry.name: entry for entry in manifest.tensors} if manifest else {}
        # Whether `source` has the format of the model that the manifest describes, so that its checksums apply.
        self.is_direct = manifest is not None and self._source_format == source.format_name
        self._is_requantized = bool(self._source_format) and not self.is_direct
        # Whether another tool may have made the output, or its quantized source.
        self.is_foreign = manifest is None or self._is_requantized
        # How another tool's config says that its codes were chosen.
        self.declared_method = output.reader.method if output.reader and not manifest else None

    @property
    def entries(self) -> dict[str, Entry]:
        """The manifest's record of each of the source's tensors, by name. Empty unless `is_direct`."""
        return self._entries if self.is_direct else {}

    def reason(self, name: str) -> str | None:
        """Why a tensor was kept, or got another scheme than was asked for."""
        return self._entries[name].reason if name in self._entries else None

    def record(self, name: str) -> Record:
        """What is known of how a quantized weight was made from this source."""
        entry = self._entries.get(name)
        if entry is None:
            return Record()
        if self.is_direct:
            return Record(recorded_method(entry), entry.sqnr_db)
        if not (self._is_requantized or (self._manifest and self._manifest.source_smoothing)):
            return Record()
        # Repacked codes may have come from calibration. Any others carry the error of their source as well.
        return Record(Gptq.name if entry.method == Repack.name else REQUANTIZED, entry.sqnr_db)

    def smoothing(self, originals: list[Weight]) -> Smoothing:
        """The folds between the source's weights and the output. Those that do not fit the weights are left out."""
        if self._manifest is None:
            return Smoothing()
        folds = self._manifest.smoothing
        if self._manifest.source_smoothing and not self.is_direct:
            applied = recorded_smoothing(self._source.checkpoint.folder)
            folds = folds + [fold for fold in self._manifest.source_smoothing if fold not in applied]
        shapes = {weight.name: weight.shape for weight in originals} if folds else {}
        return Smoothing(fold for fold in folds if fold.fits(shapes))

    @property
    def may_be_rescaled(self) -> bool:
        """Whether another tool may have moved factors between the layers, which no manifest records."""
        has_folds = self._manifest and (self._manifest.smoothing or self._manifest.source_smoothing)
        return self.is_foreign and self._output.reader is not None and not has_folds

    @property
    def rescaled_by(self) -> str | None:
        """The method that moved them, if the config or the format that the output was converted from names one."""
        if self._source_format == AutoAwq.name:
            return "AWQ"
        return self._output.reader.rescaled_by if self._output.reader else None
