"""JSON from strangers: limits first, then one reader for the files that people edit."""

import json
from typing import Any

from fp8q._errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_INDEX_BYTES = 100_000_000
MAX_CONFIG_BYTES = 20_000_000
MAX_MANIFEST_BYTES = 1_000_000_000
MAX_DEPTH = 64
# Parsed values take about a hundred bytes each, whatever their text took.
FREE_VALUES, BYTES_PER_VALUE = 500_000, 6


def check_size(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise CheckpointError(
            f"{where}: {size:,} bytes of JSON is past the limit of {limit // 10**6} MB. "
            "The file is damaged, or is not what its name says; fetch it again."
        )


def parse(text: str, where: str, **hooks: Any) -> dict[str, Any]:
    """The JSON object in `text`."""
    if sum(map(text.count, "[{,")) > FREE_VALUES + len(text) // BYTES_PER_VALUE:
        raise CheckpointError(
            f"{where}: its JSON is nested too deep or packed too densely. Past the first {FREE_VALUES:,} values, "
            f"the limit is one for every {BYTES_PER_VALUE} bytes. Fetch the file again."
        )
    try:
        document = json.loads(text, **hooks)
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        raise CheckpointError(f"{where}: not valid JSON ({error}). Mend the file, or fetch it again.") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{where}: its JSON is not an object. Mend the file, or fetch it again.")
    return document


def parse_document(raw: bytes, where: str) -> dict[str, Any]:
    """A config, index or manifest, in whichever encoding an editor saved it."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    level: list[Any] = [document := parse(text, where)]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return document
    raise _too_deep(where)


def render(document: dict[str, Any]) -> bytes:
    """The same bytes, whatever order the keys came in."""
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()


def render_index(total_size: int, weight_map: dict[str, str]) -> bytes:
    """One tensor to a line, by json's fast path, which `indent` turns off."""
    rows = json.dumps(weight_map, sort_keys=True, separators=(",\n    ", ": "))[1:-1]
    return f'{{\n  "metadata": {{"total_size": {total_size}}},\n  "weight_map": {{\n    {rows}\n  }}\n}}\n'.encode()


def _too_deep(where: str) -> CheckpointError:
    return CheckpointError(f"{where}: its JSON is nested past the limit of {MAX_DEPTH} levels. Fetch the file again.")
