"""`fp8q-eval.json`: the figures that `eval` leaves in an output, for its model card."""

import json

import msgspec
import xxhash

from fp8q._checkpoint import json_text
from fp8q._checkpoint.checkpoint import read_document
from fp8q._checkpoint.folder import EVALUATIONS, Folder, locate
from fp8q._checkpoint.inventory import CONFIG
from fp8q._errors import CheckpointError
from fp8q._output.destination import Destination
from fp8q._output.manifest import Manifest


class Measurement(msgspec.Struct):
    """One run of `eval`. The figures are named as in an `Evaluation`."""

    model_digest: str
    text_digest: str  # of the tokens, window by window
    against_source: bool  # False where a requantized model was compared with another form of its source
    tokens: int
    sequence_length: int
    kl: float
    top1_agreement: float
    perplexity: float
    source_perplexity: float
    served_kl: float
    served_top1_agreement: float
    served_perplexity: float
    rounded: list[str]

    @property
    def conditions(self) -> tuple[str, bool]:
        return self.text_digest, self.against_source


class _Document(msgspec.Struct):
    evaluations: list[Measurement]


def model_digest(folder: Folder, manifest: Manifest) -> str:
    """Identifies the weights, the source that they were made from, and the config, which says how they are served."""
    config = folder.read(CONFIG, 0, folder.sizes[CONFIG]) if CONFIG in folder.sizes else b""
    return xxhash.xxh3_64_hexdigest(json.dumps([manifest.weights_digest, manifest.source_digest]).encode() + config)


def read_measurements(folder: Folder) -> list[Measurement]:
    if EVALUATIONS not in folder.sizes:
        return []
    try:
        return msgspec.convert(read_document(folder, EVALUATIONS, json_text.MAX_CONFIG_BYTES), _Document).evaluations
    except (msgspec.ValidationError, CheckpointError):
        raise CheckpointError(f"{locate(folder, EVALUATIONS)} is damaged or unreadable. Run fp8q eval again.") from None


def save_measurement(folder: Folder, new: Measurement) -> None:
    """Add to the figures of this same model. Those for the same text, or for other weights, are replaced."""
    try:
        earlier = read_measurements(folder)
    except CheckpointError:
        earlier = []
    kept = [old for old in earlier if old.model_digest == new.model_digest and old.conditions != new.conditions]
    document = msgspec.to_builtins(_Document(sorted([*kept, new], key=lambda each: each.conditions)))
    Destination(folder.path(EVALUATIONS), follow_link=False).write(json_text.render(document))
