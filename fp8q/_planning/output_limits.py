"""Refusing a plan whose output a loader or `verify` would refuse to open."""

from fp8q._checkpoint import inventory, json_text
from fp8q._checkpoint.folder import leaves_folder
from fp8q._errors import CheckpointError
from fp8q._output.checksum import BYTES_PER_PIECE, FREE_PIECES
from fp8q._planning.plan import Plan
from fp8q._weights import Quantized


def check_limits(plan: Plan) -> None:
    _check_pieces(plan)
    _check_readable(plan)


def _check_pieces(plan: Plan) -> None:
    """Refuse a plan with more small checksum pieces than `verify` accepts. Each matrix of a stack is one piece."""
    pieces = 0
    stacks = ((step.source, step.target) for step in plan.steps if len(step.source.shape) == 3)
    for source, target in stacks:
        if isinstance(target, Quantized):
            pieces += (source.shape[0] - 1) * len(target.modules[0].tensors) if len(target.modules) == 1 else 0
        elif isinstance(source, Quantized):
            pieces += source.shape[0] - 1
    if pieces > FREE_PIECES + plan.size // (2 * BYTES_PER_PIECE):  # the other half is for large matrices' pieces
        raise CheckpointError(
            f"{plan.source.folder.label}: its stacks of tiny matrices would need {pieces:,} checksum pieces, "
            f"past the limit of {FREE_PIECES:,} small ones. Leave those stacks unquantized."
        )


def _check_readable(plan: Plan) -> None:
    """Refuse JSON that is too large, and a shard whose name is unsafe."""

    def check_size(what: str, size: int, limit: int, remedy: str) -> None:
        if size > limit:
            raise CheckpointError(
                f"{plan.source.folder.label}: the output's {what} would take {size:,} bytes, past the limit of "
                f"{limit // 10**6} MB. {remedy}."
            )

    for shard in plan.shards:
        if leaves_folder(shard.name):
            raise CheckpointError(f"{shard.name}: on Windows this name leads out of its folder. Rename the file.")
        remedy = "Shorten its metadata, or save the model in more shards"
        check_size(f"header of {shard.name}", len(shard.header) - 8, json_text.MAX_HEADER_BYTES, remedy)
    if plan.config is not None:
        size = len(json_text.render(plan.config))
        check_size(inventory.CONFIG, size, json_text.MAX_CONFIG_BYTES, "Shorten the source's")
    if plan.index:
        # A tensor's line in the index is shorter than its entry in the header and its shard's name together.
        bound = sum(len(s.header) + len(s.tensors) * len(s.name) for s in plan.shards)
        if bound > json_text.MAX_INDEX_BYTES:  # rendering it would slow a dry run
            size = len(plan.documents[plan.index])
            check_size(plan.index, size, json_text.MAX_INDEX_BYTES, "Leave the experts unquantized with --skip")
