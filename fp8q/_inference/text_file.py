"""A text file, read piece by piece in whichever encoding it was saved."""

import codecs
import io
import os
import re
from collections.abc import Iterator

from fp8q._checkpoint.checkpoint import Location
from fp8q._errors import UsageError

_SAMPLE_BYTES, _PIECE_CHARACTERS = 2**20, 2**16
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = "\ufffd"
_FILLER = dict.fromkeys(map(ord, "\ufeff\x1a\0"))  # byte order marks, DOS's end of file, and padding
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f\ue000-\uf8ff\ufffd]")
_MOST_NOT_TEXT = 0.02
_MOST_ACCENTED = 0.3  # no language that Windows-1252 spells has this share of characters beyond ASCII
_DOCUMENTS = (b"%PDF-", b"{\\rtf")  # formats that can pass for text


class TextFile:
    def __init__(self, location: Location) -> None:
        self.label = os.fspath(location)
        self.notices: list[str] = []

    def pieces(self) -> Iterator[str]:
        """The text with "\\n" line ends, cut between words. The file is read once, so it may be a pipe."""
        try:
            with open(os.path.expanduser(self.label), "rb", buffering=_SAMPLE_BYTES) as file:
                assert isinstance(file, io.BufferedReader)
                text, rest = io.TextIOWrapper(file, self._encoding(file.peek()), errors="replace"), ""
                while piece := text.read(_PIECE_CHARACTERS):
                    piece = rest + piece.translate(_FILLER)
                    cut = piece.rfind(" ") if " " in piece[1:] else len(piece)
                    yield piece[:cut]
                    rest = piece[cut:]
                yield rest
        except OSError as error:
            raise UsageError(f"{self.label}: cannot be read ({error.strerror}). Pass --text a text file.") from None

    def _encoding(self, sample: bytes) -> str:
        encoding = _guess_encoding(sample)
        text = codecs.getincrementaldecoder(encoding)("replace").decode(sample).rstrip("\0")
        if not text.translate(_FILLER).strip() and len(sample) < _SAMPLE_BYTES:
            raise UsageError(f"{self.label}: it is empty. Pass --text a file with a few thousand words or more.")
        if not text or sample.startswith(_DOCUMENTS) or _is_binary(text):
            raise UsageError(f"{self.label}: it is binary, not plain text. Unpack or export it to a UTF-8 text file.")
        if encoding == "cp1252":
            if _beyond_ascii(text) > _MOST_ACCENTED * len(text):
                raise UsageError(f"{self.label}: its encoding is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
            self.notices.append(f"{self.label} is not UTF-8, so it was read as Windows-1252.")
        elif _UNDECODED in text:
            self.notices.append(f"{self.label} holds bytes that are not {encoding.upper()}; they were read as U+FFFD.")
        return encoding


def _guess_encoding(sample: bytes) -> str:
    if marked := next((encoding for mark, encoding in _MARKS.items() if sample.startswith(mark)), None):
        return marked
    # In UTF-16, spaces and line ends put zeros on one side of the pairs, whatever the language.
    unpadded = sample.rstrip(b"\0")
    even, odd = unpadded[0::2].count(0), unpadded[1::2].count(0)
    if abs(even - odd) > min(even, odd) and _is_binary(unpadded.decode("latin-1")):
        return "utf-16-be" if even > odd else "utf-16-le"
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    # A few broken characters among many sound ones are damage, not another encoding.
    return "utf-8" if 2 * text.count(_UNDECODED) <= _beyond_ascii(text) else "cp1252"


def _is_binary(text: str) -> bool:
    return len(_NOT_TEXT.findall(text)) > _MOST_NOT_TEXT * len(text) + 1


def _beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))
