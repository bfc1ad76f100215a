"""Removing what must not be published. Training tools write the paths of their machine into the cards they make."""

import re
from collections.abc import Iterable

from fp8q._checkpoint.source import SECRET_TEXT

_PRIVATE_KEY = r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:\s|\\n)+[\w+/=\s\\]{20,}(?:-----END [A-Z ]*PRIVATE KEY-----)?"
_SECRET = re.compile(rf"{_PRIVATE_KEY}|(?:{SECRET_TEXT.pattern.decode()})[\w-]*", re.ASCII)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[\w.%-]+:[\w.%-]{16,}@")

# Other absolute paths, such as /tmp/out.wav, are more often examples than private.
_PRIVATE_ROOT = r"/(?:home|Users|root|mnt|scratch|nfs|fsx|gpfs|lustre)\d*(?=/)|[A-Za-z]:[\\/]+Users(?=[\\/])"
# After a word, a path is part of a URL. A trainer's link to a local model is the Hub's address and then that path.
_PATH_START = r"(?:(?<![\w./~:-])|(?<=huggingface\.co/)|(?<=file://))"
_PARTS = r"(?![\w-])(?:[\\/]+[\w.@+=~-]+)*"
_NESTED_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?[\\/]+[^\\/]+[\\/]+[^\\/]")
_HOME = re.compile(r".*\b(home|Users)[\\/]+[^\\/]+")


def without_secrets(text: str) -> str:
    return _PASSWORD_IN_URL.sub("", _SECRET.sub("REDACTED", text))


def without_paths(text: str, names: Iterable[str] = ()) -> str:
    """Cut each private path down to its last part. Those of `names` that are paths are private, with all below them."""
    known = sorted(filter(_NESTED_PATH.match, names), key=len, reverse=True)
    beginnings = "|".join([*(re.escape(path.rstrip("/\\")) for path in known), _PRIVATE_ROOT])
    return re.sub(f"{_PATH_START}(?:{beginnings}){_PARTS}", _shortened, text)


def _shortened(path: re.Match[str]) -> str:
    last = "home" if _HOME.fullmatch(path[0]) else re.split(r"[\\/]", path[0])[-1]
    return f"path/to/{last}"
