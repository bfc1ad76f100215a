"""Requests to the Hub, or to the mirror that HF_ENDPOINT names, and what their failures mean.

huggingface_hub 1 and 2 stand on different HTTP libraries. Only what their clients share is used, and neither is named.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

from huggingface_hub import constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from fp8q._checkpoint.disk import unwritable
from fp8q._errors import CheckpointError, UnreachableError

COMMIT = re.compile(r"[0-9a-f]{40}")

# Seconds between attempts. The first request gives up early, so that a wrong id or no network is reported at once.
FIRST_PAUSES = (0.3,)
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)

_CONNECT_SECONDS = 5.0
_MOST_ANSWER_SECONDS = 30.0
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"

T = TypeVar("T")


class Listed(NamedTuple):
    """What a listing says of a file. A mirror may leave out either part."""

    size: int | None = None
    blob: str | None = None  # the name of its content in the cache, which commits share


class _StatusError(Exception):
    def __init__(self, response: Any) -> None:
        self.response = response


class HubClient:
    """The token is looked up for each request and never held, so a client can be sent to another machine."""

    def __init__(self, repo_id: str) -> None:
        self.repo_id = repo_id
        self._endpoint = constants.ENDPOINT

    def listing(self, revision: str) -> tuple[str, dict[str, Listed]]:
        """The commit that a revision stands for, and its files."""
        url = f"{self._endpoint}/api/models/{self.repo_id}/revision/{quote(revision, safe='')}?blobs=true"

        def ask() -> tuple[str, dict[str, Listed]]:
            with _request("GET", url, {}) as response:
                response.read()
                model = response.json()
            if not COMMIT.fullmatch(model["sha"]):
                raise ValueError("not a commit")
            return model["sha"], {file["rfilename"]: _listed(file) for file in model["siblings"]}

        return self._persist(ask, revision, None, FIRST_PAUSES)

    def size(self, commit: str, name: str) -> int:
        def ask() -> int:
            with self._file("HEAD", commit, name, {}) as response:
                return int(response.headers["Content-Length"])

        return self._persist(ask, commit, name, PAUSES)

    def read(self, commit: str, name: str, start: int, end: int) -> bytes:
        def ask() -> bytes:
            with self._file("GET", commit, name, {"Range": f"bytes={start}-{end - 1}"}) as response:
                # A server that ignores Range sends the whole file. It is hung up on once it has sent enough.
                at = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
                pieces = []
                for piece in response.iter_bytes():
                    pieces.append(piece[max(0, start - at) : max(0, end - at)])
                    if (at := at + len(piece)) > end:
                        break
            if at < end:
                raise EOFError
            return b"".join(pieces)

        return self._persist(ask, commit, name, PAUSES)

    def download(self, commit: str, name: str, cache: Path) -> Path:
        fetch = partial(hf_hub_download, self.repo_id, name, revision=commit, cache_dir=cache, endpoint=self._endpoint)
        return Path(self._persist(fetch, commit, name, PAUSES))

    def _file(self, method: str, commit: str, name: str, headers: dict[str, str]) -> Any:
        url = hf_hub_url(self.repo_id, name, revision=commit, endpoint=self._endpoint)
        return _request(method, url, {"Accept-Encoding": "identity", **headers})

    def _persist(self, action: Callable[[], T], revision: str, name: str | None, pauses: Sequence[float]) -> T:
        """Repeat a request that may yet succeed. The libraries' messages can quote a token, so none is passed on."""
        waits = iter(pauses)
        while True:
            try:
                return action()
            except Exception as error:
                if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
                    raise unwritable(f"The Hub cache {constants.HF_HUB_CACHE}", error) from None
                response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
                if response is not None and response.status_code < 500 and response.status_code not in _PASSING:
                    raise CheckpointError(self._explain_refusal(response, revision, name)) from None
                if constants.HF_HUB_OFFLINE or (pause := next(waits, None)) is None:
                    cause = type(error.__cause__ or error).__name__
                    cause = cause if response is None else f"HTTP {response.status_code}"
                    raise UnreachableError(self._explain_silence(cause, name)) from None
            time.sleep(pause)

    def _explain_refusal(self, response: Any, revision: str, name: str | None) -> str:
        code, status = response.headers.get("X-Error-Code"), response.status_code
        if code == "GatedRepo":
            return f"{self.repo_id} is gated. Ask for access on its page at {self._host}, then {_LOG_IN}."
        if code == "RevisionNotFound":
            return f"{self.repo_id} has no revision {revision}. Pass a branch, tag or commit of it with --revision."
        if name:
            remedy = "Try another --revision" if status == HTTPStatus.NOT_FOUND else f"To get access, {_LOG_IN}"
            return f"{self.repo_id}/{name}: {self._host} does not serve it (HTTP {status}). {remedy}."
        at = "" if revision == constants.DEFAULT_REVISION else f" at revision {revision}"
        return (
            f"{self.repo_id}: no such file or folder, and no model{at} that {self._host} shows you (HTTP {status}). "
            f"Check the name; for a private or gated model, {_LOG_IN}."
        )

    def _explain_silence(self, cause: str, name: str | None) -> str:
        if constants.HF_HUB_OFFLINE:
            cause, remedy = "HF_HUB_OFFLINE is set", "Unset it"
        else:
            cause, remedy = f"{self._host} cannot be reached ({cause})", "Check the network and HF_ENDPOINT"
        if name:
            return f"{self.repo_id}/{name} was not fetched: {cause}. {remedy}, then run the same command again."
        return f"{self.repo_id}: no such file or folder, no weights in the Hub cache, and {cause}. {remedy}."

    @property
    def _host(self) -> str:
        return urlsplit(self._endpoint).netloc.rpartition("@")[2]  # without a password


def _listed(file: dict[str, Any]) -> Listed:
    size, large = file.get("size"), file.get("lfs")
    blob = large.get("sha256") if isinstance(large, dict) else file.get("blobId")
    return Listed(size if type(size) is int else None, blob if isinstance(blob, str) else None)


@contextmanager
def _request(method: str, url: str, headers: dict[str, str]) -> Iterator[Any]:
    timeout: Any = _CONNECT_SECONDS, min(constants.HF_HUB_ETAG_TIMEOUT, _MOST_ANSWER_SECONDS)
    headers = build_hf_headers() | headers
    with get_session().stream(method, url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        if response.is_error:
            raise _StatusError(response)
        yield response
