"""Reading untrusted JSON within limits, and writing a config or an index."""

import json
from itertools import chain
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


def check_density(text: str | bytes, where: str) -> None:
    values = sum(map(text.count, b"[{,")) if isinstance(text, bytes) else sum(map(text.count, "[{,"))
    if values > FREE_VALUES + len(text) // BYTES_PER_VALUE:
        raise CheckpointError(
            f"{where}: its JSON is nested too deep or packed too densely. Past the first {FREE_VALUES:,} values, "
            f"the limit is one for every {BYTES_PER_VALUE} bytes. Fetch the file again."
        )


def parse(text: str | bytes, where: str, **hooks: Any) -> dict[str, Any]:
    """The JSON object in `text`. Bytes may be UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    check_density(text, where)
    try:
        document = json.loads(text, **hooks)
    except RecursionError:
        raise _too_deep(where) from None
    except UnicodeDecodeError as error:
        raise _not_unicode(where, error, len(text)) from None
    except ValueError as error:
        raise CheckpointError(f"{where}: not valid JSON ({error}). Correct the file, or fetch it again.") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{where}: its JSON is not an object. Correct the file, or fetch it again.")
    return document


def parse_document(raw: bytes, where: str) -> dict[str, Any]:
    """Parse a config or an index."""
    if not raw:
        raise CheckpointError(f"{where}: it is empty. Download or copy it again.")
    document = parse(raw, where)
    check_depth(document, where)
    return document


def check_depth(document: dict[str, Any] | list[Any], where: str) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(node.values() if type(node) is dict else node for node in level)
        level = [child for child in children if type(child) is dict or type(child) is list]
        if not level:
            return
    raise _too_deep(where)


def render(document: dict[str, Any]) -> bytes:
    """A document as JSON, whose bytes do not depend on the order of its keys."""
    text = json.dumps(document, indent=2, sort_keys=True)
    if len(text) >= MAX_CONFIG_BYTES:  # escapes and indentation can take a config past the limit that it was read under
        text = json.dumps(document, sort_keys=True, ensure_ascii=False)
    return (text + "\n").encode(errors="backslashreplace")


def render_index(total_size: int, weight_map: dict[str, str]) -> bytes:
    """One tensor to a line. It is built by hand, since json is slow to sort and to indent."""
    quote = json.encoder.encode_basestring_ascii
    files = {file: quote(file) for file in set(weight_map.values())}
    rows = ",\n    ".join([f"{quote(name)}: {files[weight_map[name]]}" for name in sorted(weight_map)])
    return f'{{\n  "metadata": {{"total_size": {total_size}}},\n  "weight_map": {{\n    {rows}\n  }}\n}}\n'.encode()


def _too_deep(where: str) -> CheckpointError:
    return CheckpointError(f"{where}: its JSON is nested past the limit of {MAX_DEPTH} levels. Fetch the file again.")


def _not_unicode(where: str, error: UnicodeDecodeError, size: int) -> CheckpointError:
    offset = size - len(error.object) + error.start  # the decoder may have dropped a BOM
    line = error.object.count(b"\n", 0, error.start) + 1
    return CheckpointError(
        f"{where}: byte 0x{error.object[error.start]:02x} at offset {offset}, in line {line}, is not valid "
        f"{error.encoding.upper()}, so no loader reads the file. Save it as UTF-8, or fetch it again."
    )
