"""A model on the Hugging Face Hub as a Folder: pinned to one commit, and kept in the user's own cache."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import constants

from fp8q._checkpoint.background import in_background, map_requests, result
from fp8q._checkpoint.disk import absolute, check_space, unwritable
from fp8q._checkpoint.folder import EARLIER_OUTPUT, HIDDEN, MANIFEST, LocalFolder, check_inside, is_housekeeping, locate
from fp8q._checkpoint.hub_client import COMMIT, HubClient, Listed, RateLimitError
from fp8q._errors import CheckpointError, UnreachableError

_DOWNLOADS_AT_ONCE = 2  # more would share the bandwidth, and delay the shard that is needed next


class HubFolder:
    remote = True

    def __init__(self, hub_id: str, revision: str | None = None) -> None:
        """`hub_id` is NAME, ORG/NAME or ORG/NAME/SUBFOLDER."""
        parts = hub_id.split("/")
        self.label = hub_id
        self.notices: list[str] = []
        self.unlisted: dict[str, str] = {}
        self._prefix = "".join(f"{part}/" for part in parts[2:])
        self._revision = check_inside(revision or constants.DEFAULT_REVISION, "The revision")
        self._client = HubClient("/".join(parts[:2]))
        self._cache = _cache_folder(self._client.repo_id)
        self._downloads: dict[str, Future[Path]] = {}
        self._documents: set[str] = set()  # files that were read whole, which an offline run will need too
        self._listed: dict[str, Listed] = {}
        try:
            self._list_online()
        except RateLimitError:
            raise
        except UnreachableError:
            self._commit = self._cached_commit()
            if not (self._commit and any(self.root.glob("*.safetensors"))):
                raise
            self.sizes = LocalFolder(self.root).sizes
            self.notices.append(f"Offline: using the cached files of {hub_id} at {self._commit[:12]}.")
            logging.getLogger("fp8q").warning("%s", self.notices[0])

    def _list_online(self) -> None:
        self._commit, listed = self._client.listing(self._revision)
        for name, file in listed.items():
            if (path := check_inside(name, self.label)).startswith(self._prefix):
                self._listed[path.removeprefix(self._prefix)] = file
        if self._prefix and not self._listed:
            raise CheckpointError(
                f"{self.label}: no such file or folder, and {self._client.repo_id} on the Hub has no folder "
                f"{self._prefix}. Check the name."
            )
        self.unlisted = _unlisted_folders(self._listed)
        names = sorted(name for name in self._listed if not name.startswith(tuple(self.unlisted)))
        self.sizes = dict(zip(names, map_requests(self._size, names), strict=True))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_downloads": {}, "_documents": set()}

    def __setstate__(self, state: dict[str, object]) -> None:
        """On another machine, the sender's cache is used only if the two share it."""
        vars(self).update(state)
        if not self._cache.is_dir():
            self._cache = _cache_folder(self._client.repo_id)

    @property
    def root(self) -> Path:
        return self._cache / "snapshots" / self._commit / self._prefix

    def path(self, name: str) -> Path:
        if download := self._downloads.get(name):
            return result(download)
        return self._download(name)

    def read(self, name: str, start: int, size: int) -> bytes:
        end = min(start + size, self.sizes[name])
        if end - start == self.sizes[name]:
            self._documents.add(name)
        if self._is_cached(name):
            return LocalFolder(self._download(name)).read(PurePosixPath(name).name, start, size)
        return self._client.read(self._commit, self._prefix + name, start, end) if start < end else b""

    @contextmanager
    def fetching(self, names: Sequence[str]) -> Iterator[None]:
        # Weights come last, so that a cache which has them all lacks nothing else.
        wanted = dict.fromkeys([*sorted(self._documents), *sorted(names, key=lambda n: n.endswith(".safetensors"))])
        missing = [name for name in wanted if not self._is_cached(name)]
        self._check_space(missing)
        with in_background(self._download, missing, _DOWNLOADS_AT_ONCE) as self._downloads:
            try:
                yield
                for name in self._documents:
                    self.path(name)
            finally:
                self._downloads = {}
        self._remember_revision()

    def stamp(self, name: str) -> str:
        return f"{self._commit} {self._prefix}"

    def has_changed(self, name: str) -> bool:
        return False

    def origin(self, output: Path) -> dict[str, str]:
        return {"hub_id": self.label, "commit": self._commit}

    def default_output(self, suffix: str) -> Path:
        name = self.label.split("/", 1)[-1].replace("/", "-")
        return absolute(Path(f"{name}-{suffix}"))

    def _is_cached(self, name: str) -> bool:
        return (self.root / name).is_file()

    def _size(self, name: str) -> int:
        if (listed := self._listed[name].size) is not None:
            return listed
        if self._is_cached(name):
            return (self.root / name).stat().st_size
        return self._client.size(self._commit, self._prefix + name)

    def _download(self, name: str) -> Path:
        path = self.root / name
        if not self._is_cached(name):
            path = self._client.download(self._commit, self._prefix + name, self._cache.parent)
            # huggingface_hub 2 neither resumes nor removes what a killed download of this file left.
            with suppress(OSError):
                for leftover in (self._cache / "blobs").glob(f"{path.readlink().name}.*.incomplete"):
                    leftover.unlink()
        if (size := path.stat().st_size) != self.sizes[name]:
            raise CheckpointError(
                f"{locate(self, name)}: the cached copy has {size:,} bytes, not {self.sizes[name]:,}. "
                f"Delete {path.resolve()}, then run the same command again."
            )
        return path

    def _check_space(self, names: list[str]) -> None:
        """Raise if the cache lacks room for these files. Those that it holds from another commit take no more."""
        if not names:
            return
        where = f"The Hub cache {self._cache.parent}"
        try:
            self._cache.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(self._cache).free
        except OSError as error:
            raise unwritable(where, error) from None
        held = {path.name for path in self._cache.glob("blobs/*")}
        needed = sum(self.sizes[name] for name in names if self._listed.get(name, Listed()).blob not in held)
        check_space(where, needed, free, "set HF_HUB_CACHE to another folder")

    def _cached_commit(self) -> str:
        commit = self._revision
        with suppress(OSError, ValueError):
            commit = (self._cache / "refs" / self._revision).read_text().strip()
        return commit if COMMIT.fullmatch(commit) else ""

    def _remember_revision(self) -> None:
        """Record in the cache which commit the revision stands for, so that an offline run can find it."""
        if self._cached_commit() != self._commit:
            with suppress(OSError):  # a read-only cache
                ref = self._cache / "refs" / self._revision
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self._commit)


def _cache_folder(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / "--".join(["models", *repo_id.split("/")])


def _unlisted_folders(names: Iterable[str]) -> dict[str, str]:
    """The subfolders that a LocalFolder would pass over in a copy of the repository."""
    unlisted: dict[str, str] = {}
    for path in map(PurePosixPath, names):
        folders = path.parents[:-1]
        unlisted |= {f"{folder}/": HIDDEN for folder in folders if is_housekeeping(folder.name)}
        if folders and path.name == MANIFEST:
            unlisted[f"{path.parent}/"] = EARLIER_OUTPUT
    return unlisted
