"""The file given as --text: plain text or JSONL, in whichever encoding it was saved."""

import io
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from fp8q._checkpoint.checkpoint import Location
from fp8q._encoding import detect_encoding
from fp8q._errors import UsageError
from fp8q._inference.text.jsonl import Conversation, is_record, read_records

_SAMPLE_BYTES = 2**24  # these decide the encoding; they hold millions of tokens, more than a run uses
_PIECE_CHARACTERS = 2**16
_FILLER = dict.fromkeys(map(ord, "\ufeff\x1a\0"))  # byte order marks, DOS's end of file, and padding
_UNDECODED = "\ufffd"
_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_OPENING_BRACE = re.compile(r"(\[\s*)?\{")


class TextFile:
    def __init__(self, location: Location) -> None:
        self.label = os.fspath(location)
        self.notices: list[str] = []  # complete once the text has been read

    def pieces(self) -> Iterator[str | Conversation]:
        """The file's content in order: runs of text with "\\n" line ends, and a JSONL file's conversations.

        The file is read once, and only as far as the caller goes, so it may be a pipe or larger than memory.
        """
        try:
            with open(os.path.expanduser(self.label), "rb") as file:
                sample = file.read(_SAMPLE_BYTES)
                encoding = self._detect_encoding(sample)
                text = io.TextIOWrapper(io.BufferedReader(_Replay(sample, file)), encoding, errors="replace")
                if self._is_jsonl(sample.decode(encoding, errors="replace")):
                    yield from read_records(map(self._clean, text), self.label)
                else:
                    yield from self._cut_between_words(text)
        except OSError as error:
            raise UsageError(f"{self.label}: cannot be read ({error.strerror}). Pass --text a text file.") from None

    def add_notice(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def _detect_encoding(self, sample: bytes) -> str:
        encoding = detect_encoding(sample)
        if encoding is None:
            raise UsageError(f"{self.label}: it is binary, not plain text. Unpack or export it to a UTF-8 text file.")
        if not encoding.lower().startswith("utf"):
            name = "Shift-JIS (CP932)" if encoding == "CP932" else encoding
            self.add_notice(
                f"{self.label} is not valid UTF-8, so it was read as {name}. If that is wrong, save it as UTF-8."
            )
        return encoding

    def _is_jsonl(self, start: str) -> bool:
        """Whether the file is JSONL, judged by its name or, since a pipe has none, by its first line."""
        start = start.lstrip("\ufeff\x1a\0 \t\r\n")
        if not start:
            raise UsageError(f"{self.label}: it is empty. Pass --text a file with a few thousand words or more.")
        first_line = start.partition("\n")[0].partition("\r")[0]
        if self.label.lower().endswith(_JSONL_SUFFIXES) or is_record(first_line.translate(_FILLER)):
            return True
        if _OPENING_BRACE.match(start):
            self.add_notice(
                f"{self.label} starts like JSON or markup, but was read as plain text, braces and all. "
                'JSONL needs one object in each line, with "text" or "messages".'
            )
        return False

    def _cut_between_words(self, text: TextIO) -> Iterator[str]:
        rest = ""
        while piece := text.read(_PIECE_CHARACTERS):
            piece = rest + self._clean(piece)
            cut = piece.rfind(" ") if " " in piece[1:] else len(piece)
            yield piece[:cut]
            rest = piece[cut:]
        yield rest

    def _clean(self, text: str) -> str:
        if _UNDECODED in text:
            self.add_notice(f"{self.label} holds damaged characters, which the model sees as U+FFFD.")
        return text.translate(_FILLER)


class _Replay(io.RawIOBase):
    """The bytes already read from a file, and then the rest of it. A pipe cannot seek back to its start."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
