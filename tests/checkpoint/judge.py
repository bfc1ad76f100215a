"""Holds fp8q's header parser against the safetensors library's."""

from safetensors import SafetensorError, deserialize, safe_open

import fp8q
from fp8q._checkpoint.folder import LocalFolder
from fp8q._checkpoint.header import read_shard


def read_alike(path):
    """False if fp8q refuses the file. If it reads it, the library must read the same."""
    try:
        shard = read_shard(LocalFolder(path), path.name)
    except fp8q.Error:
        return False
    data = path.read_bytes()
    try:
        theirs = {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in deserialize(data)}
    except SafetensorError as error:
        raise AssertionError(f"fp8q read what the library refuses ({error}): {data[:300]!r}") from None
    assert {t.name: (t.dtype, t.shape, data[t.offset : t.offset + t.size]) for t in shard.tensors} == theirs
    with safe_open(path, "numpy") as file:
        assert shard.metadata == (file.metadata() or {})
    return True
