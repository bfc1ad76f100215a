"""Requests to the Hub, or to the mirror that HF_ENDPOINT names, and what their failures mean.

huggingface_hub does the retrying, and waits as long as a rate limit asks.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from huggingface_hub import constants, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, httpx

from fp8q._bar import Bar
from fp8q._checkpoint.disk import unwritable
from fp8q._errors import CheckpointError, Error, UnreachableError

COMMIT = re.compile(r"[0-9a-f]{40}")

# The first request gives up early, so that a missing network is reported at once.
_FIRST_RETRIES = {
    "max_retries": 3,
    "base_wait_time": 0.1,
    "retry_on_exceptions": (httpx.NetworkError, httpx.RemoteProtocolError),
}
_CONNECT_SECONDS = 5.0
_MOST_ANSWER_SECONDS = 30.0
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_NO_BAR: Any = partial(Bar, disable=True)  # a second bar would tear fp8q's

_requested: ContextVar[str | None] = ContextVar("requested", default=None)  # the model that this thread is asking for


class RateLimitError(UnreachableError):
    """The Hub's rate limit is used up. The cache is not used instead, because the Hub may have a newer commit."""


class Listed(NamedTuple):
    """What a listing says of a file. A mirror may leave out either part."""

    size: int | None = None
    blob: str | None = None  # the name of its content in the cache, which commits share


class HubClient:
    """Requests for one repository. It never stores the token, so it can be sent to another machine."""

    def __init__(self, repo_id: str) -> None:
        self.repo_id = repo_id
        self._endpoint = constants.ENDPOINT

    def listing(self, revision: str) -> tuple[str, dict[str, Listed]]:
        """The commit that a revision stands for, and its files."""
        url = f"{self._endpoint}/api/models/{self.repo_id}/revision/{quote(revision, safe='')}?blobs=true"
        with self._explaining(revision), _request("GET", url, {}, **_FIRST_RETRIES) as response:
            response.read()
        try:
            model = response.json()
            if COMMIT.fullmatch(model["sha"]):
                return model["sha"], {str(file["rfilename"]): _listed(file) for file in model["siblings"]}
        except (ValueError, KeyError, TypeError):
            pass
        raise self._unanswered("its answer does not describe a model", None)

    def size(self, commit: str, name: str) -> int:
        with self._explaining(commit, name), self._file("HEAD", commit, name, {}) as response:
            length = response.headers.get("Content-Length", "")
        if not length.isdecimal():
            raise self._unanswered("its answer gives no size", name)
        return int(length)

    def read(self, commit: str, name: str, start: int, end: int) -> bytes:
        headers = {"Range": f"bytes={start}-{end - 1}"}
        with self._explaining(commit, name), self._file("GET", commit, name, headers) as response:
            # A server that ignores Range sends the whole file. It is hung up on once it has sent enough.
            at = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            pieces = []
            for piece in response.iter_bytes():
                pieces.append(piece[max(0, start - at) : max(0, end - at)])
                at += len(piece)
                if at > end:
                    break
        if at < end:
            raise self._unanswered("its answer was cut short", name)
        return b"".join(pieces)

    def download(self, commit: str, name: str, cache: Path) -> Path:
        with self._explaining(commit, name):
            try:
                path = hf_hub_download(
                    self.repo_id, name, revision=commit, cache_dir=cache, endpoint=self._endpoint, tqdm_class=_NO_BAR
                )
            except RuntimeError:  # how hf_xet reports a transfer that it has given up on
                raise self._unanswered("the transfer failed", name) from None
        return Path(path)

    def _file(self, method: str, commit: str, name: str, headers: dict[str, str]) -> AbstractContextManager[Any]:
        url = hf_hub_url(self.repo_id, name, revision=commit, endpoint=self._endpoint)
        return _request(method, url, {"Accept-Encoding": "identity", **headers})

    @contextmanager
    def _explaining(self, revision: str, name: str | None = None) -> Iterator[None]:
        """Turn a failed request into an Error. The libraries' messages can quote a token, so none is passed on."""
        before = _requested.set(self.repo_id)
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise self._explain(error, revision, name) from None
        finally:
            _requested.reset(before)

    def _explain(self, error: Exception, revision: str, name: str | None) -> Error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return unwritable(f"The Hub cache {constants.HF_HUB_CACHE}", error)
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is None:
            return self._unanswered(type(error.__cause__ or error).__name__, name)
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            return RateLimitError(
                f"{self.repo_id}: the rate limit of {self._host} is used up (HTTP 429). Wait a few minutes, then run "
                f"the same command again. For a higher limit, {_LOG_IN}; to use only the cache, set HF_HUB_OFFLINE=1."
            )
        if response.is_server_error or response.status_code == HTTPStatus.REQUEST_TIMEOUT:
            return self._unanswered(f"HTTP {response.status_code}", name)
        return CheckpointError(self._explain_refusal(response, revision, name))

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

    def _unanswered(self, cause: str, name: str | None) -> UnreachableError:
        if constants.HF_HUB_OFFLINE:
            cause, remedy = "HF_HUB_OFFLINE is set", "Unset it"
        else:
            cause, remedy = f"{self._host} cannot be reached ({cause})", "Check the network and HF_ENDPOINT"
        if name:
            message = f"{self.repo_id}/{name} was not fetched: {cause}. {remedy}, then run the same command again."
        else:
            message = f"{self.repo_id}: no such file or folder, no weights in the Hub cache, and {cause}. {remedy}."
        return UnreachableError(message)

    @property
    def _host(self) -> str:
        return urlsplit(self._endpoint).netloc.rpartition("@")[2]  # without a password


def _listed(file: dict[str, Any]) -> Listed:
    size, large = file.get("size"), file.get("lfs")
    blob = large.get("sha256") if isinstance(large, dict) else file.get("blobId")
    return Listed(size if type(size) is int else None, blob if isinstance(blob, str) else None)


@contextmanager
def _request(method: Any, url: str, headers: dict[str, str], **retries: Any) -> Iterator[Any]:
    timeout = httpx.Timeout(min(constants.HF_HUB_ETAG_TIMEOUT, _MOST_ANSWER_SECONDS), connect=_CONNECT_SECONDS)
    headers = build_hf_headers() | headers
    with http_stream_backoff(method, url, headers=headers, timeout=timeout, follow_redirects=True, **retries) as answer:
        yield answer.raise_for_status()


def _filter_warning(record: logging.LogRecord) -> bool:
    """Drop huggingface_hub's warnings about fp8q's own requests, which quote signed addresses, but report a wait."""
    repo_id = _requested.get()
    if repo_id and record.getMessage().startswith("Rate limited"):
        logging.getLogger("fp8q").warning("%s: %s", repo_id, record.getMessage())
    return repo_id is None


logging.getLogger(http_stream_backoff.__module__).addFilter(_filter_warning)
logging.getLogger(hf_hub_download.__module__).addFilter(_filter_warning)
