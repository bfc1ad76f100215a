"""JSONL text: in each line an object with "text", or with "messages" as chat APIs take them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from fp8q._errors import UsageError
from fp8q._text import listed

_BETWEEN_TEXTS = "\n\n"
_EXPECTED = 'Each line must be one object, {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


class Conversation(NamedTuple):
    place: str  # the file and line, for an error message
    messages: list[dict[str, Any]]  # each has a "role" and a "content", both strings
    tools: list[dict[str, Any]] | None


class _Part(msgspec.Struct):
    text: str = ""  # an image or a sound has none


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None  # a tool call may have none


class _Record(msgspec.Struct):
    text: str | None = None
    messages: list[_Message] | None = None


def is_record(line: str) -> bool:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and ("text" in fields or "messages" in fields)


def read_records(lines: Iterable[str], label: str) -> Iterator[str | Conversation]:
    """Each line's conversation or text. Texts are set apart by a blank line, like paragraphs."""
    follows_text = False
    for number, line in enumerate(lines, 1):
        if not line.strip() or not (piece := _read_record(line, f"{label}, line {number}")):
            continue
        if follows_text:
            yield _BETWEEN_TEXTS
        yield piece
        follows_text = isinstance(piece, str)


def _read_record(line: str, place: str) -> str | Conversation:
    """One line's conversation or text. "messages" wins over "text", and an empty record gives an empty string."""
    try:
        fields = json.loads(line)
        record = msgspec.convert(fields, _Record)
    except json.JSONDecodeError as error:
        raise UsageError(f"{place}: it is not JSON ({error.msg}: column {error.colno}). {_EXPECTED}") from None
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise UsageError(f"{place}: {error}. {_EXPECTED}") from None
    if "text" not in fields and "messages" not in fields:
        keys = listed(map(json.dumps, fields)) or "no keys"
        raise UsageError(f'{place}: it has {keys}, but neither "text" nor "messages". {_EXPECTED}')
    if not record.messages:
        return record.text or ""
    # A message's other keys, such as its tool calls, go to the template as they are.
    pairs = zip(fields["messages"], record.messages, strict=True)
    messages = [given | {"content": _plain(message.content)} for given, message in pairs]
    return Conversation(place, messages, fields.get("tools") or None)


def _plain(content: str | list[_Part] | None) -> str:
    """A message's content as one string, because only some chat templates take a list of parts."""
    if isinstance(content, list):
        return "".join(part.text for part in content)
    return content or ""
