"""Finding the model to judge an output against."""

from fp8q._checkpoint.checkpoint import Location, open_folder, open_origin, read_checkpoint
from fp8q._checkpoint.folder import MANIFEST, Folder
from fp8q._errors import CheckpointError, UsageError
from fp8q._formats.reading import Model, read_model
from fp8q._output.manifest import Manifest


def read_source(output: Folder, manifest: Manifest | None, source: Location | None) -> Model:
    """The model that an output was made from: the one given, or else the one that its manifest names."""
    if source:
        model = read_model(read_checkpoint(open_folder(source)))
    elif manifest is None:
        raise UsageError(
            f"{output.label} has no {MANIFEST} with checksums or a source. Pass the original with --source."
        )
    else:
        try:
            model = read_model(read_checkpoint(open_origin(output, manifest.source)))
        except CheckpointError as error:
            raise CheckpointError(
                f"The source of {output.label} has moved or changed, so the output cannot be compared with it. Pass it "
                f"with --source, or run `fp8q verify --checksums-only`. ({error})"
            ) from None
    model.require_sound()
    return model
