"""Telling whether the files that a run reads have changed, during the run or since an interrupted one."""

import shlex
from collections.abc import Iterator

from fp8q._checkpoint import side_files
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.folder import locate
from fp8q._checkpoint.inventory import CONFIG
from fp8q._commands.request import Request
from fp8q._errors import CheckpointError
from fp8q._text import listed


def source_stamps(source: Checkpoint) -> dict[str, str]:
    """For each file that decides the output's tensors, a string that changes whenever the file does."""
    return {name: source.folder.stamp(name) for name in _source_files(source)}


def changed_inputs(request: Request) -> Iterator[str]:
    """The paths of the files that decide the output's tensors, and that changed during the run."""
    source, importance = request.plan.source, request.importance
    yield from (locate(source.folder, name) for name in _source_files(source) if source.folder.has_changed(name))
    if importance and importance.folder.has_changed(importance.folder.location.name):
        yield importance.folder.label


def drop_changed_side_files(source: Checkpoint) -> list[str]:
    """Leave behind what changed while it was copied, unless the model may need it. Returns a notice of that."""
    changed = [name for name in source.extras if source.folder.has_changed(name)]
    if needed := next(filter(side_files.may_be_needed, changed), None):
        raise CheckpointError(
            f"{locate(source.folder, needed)}: it changed during the run. The work so far is kept. Run the same "
            f"command again, with --exclude {shlex.quote(needed)} if the file keeps changing."
        )
    source.leave_behind(dict.fromkeys(changed, side_files.LOG))
    return [f"Not copied, because they changed during the run: {listed(changed, 5)}."] if changed else []


def _source_files(source: Checkpoint) -> list[str]:
    """The files that decide the output's tensors."""
    documents = [name for name in (source.index, CONFIG) if name and name in source.folder.sizes]
    return [shard.name for shard in source.shards] + documents
