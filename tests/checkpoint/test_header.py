import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8q
from fp8q._checkpoint.folder import LocalFolder
from fp8q._checkpoint.header import DTYPE_BITS, Tensor, lay_out, read_shard
from tests.checkpoint.judge import read_alike

HEADER = (
    '{"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},'
    '"é":{"dtype":"F32","shape":[],"data_offsets":[12,16]},"c":{"dtype":"U8","shape":[0,7],"data_offsets":[16,16]}}'
)


def write(folder, header, data=bytes(range(16))):
    header = header.encode() if isinstance(header, str) else header
    path = folder / "x.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def read(path):
    return read_shard(LocalFolder(path), path.name)


@pytest.mark.parametrize(
    "header",
    [
        HEADER,
        HEADER + "   ",
        HEADER.replace('{"format":"pt"}', "null"),
        HEADER.replace('{"format":"pt"}', "{}"),
        HEADER.replace('"a"', '"a-\\ud83d\\ude00"'),
        HEADER.replace("[0,12]", '[0,12],"s":"a:b","n":[-1,0.5],"o":{"k":null},"b":true'),
        json.dumps(dict(reversed(json.loads(HEADER).items())), indent=1),
    ],
)
def test_reads_what_the_library_reads(tmp_path, header):
    assert read_alike(write(tmp_path, header))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[12,16]", "[8,12]", "tensor é overlaps"),
        ("[12,16]", "[112,116]", "out of range"),
        ("[2,3]", "[2,4]", "tensor a takes 12 bytes"),
        ("[2,3]", "[-2,-3]", "tensor a lacks"),
        ("[2,3]", "[2.0,3]", "tensor a lacks"),
        ("[2,3]", "[true,6]", "tensor a lacks"),
        ("[0,7]", "[0,99999999999999999999999]", "tensor c lacks"),
        ("[0,12]", "[-0,12]", "tensor a lacks"),
        ("[0,12]", '[0,12],"x":NaN', "not a finite number"),
        ("[0,12]", '[0,12],"x":1e999', "not a finite number"),
        pytest.param("[0,12]", '[0,12],"x":' + "[" * 200 + "]" * 200, "limit of 64", id="deep field"),
        ("BF16", "BF17", "unknown dtype"),
        ('"c"', '"a"', "a appears twice"),
        ("[0,12]", '[0,12],"dtype":"F16"', "dtype appears twice"),
        ('"pt"', '"pt","format":"np"', "format appears twice"),
        ("[0,12]", "[0,12,12]", "tensor a lacks"),
        ("[2,3]", "[2,3" + ",1" * 31 + "]", "tensor a lacks"),
        ('"c"', '"\\ud83d"', "not UTF-8"),
        ('"pt"', "1", "metadata"),
        ('{"__m', '\ufeff{"__m', "not valid JSON"),
        pytest.param('{"format":"pt"}', "[" * 100_000 + "]" * 100_000, "limit of 64", id="deep"),
    ],
)
def test_refusals_say_what_is_wrong(tmp_path, old, new, message):
    with pytest.raises(fp8q.CheckpointError, match=message):
        read(write(tmp_path, HEADER.replace(old, new)))


@pytest.mark.parametrize(("data", "message"), [(bytes(15), "cut short"), (bytes(17), "follow the last tensor")])
def test_the_data_must_end_with_the_last_tensor(tmp_path, data, message):
    with pytest.raises(fp8q.CheckpointError, match=message):
        read(write(tmp_path, HEADER, data))


def test_an_oversized_header_is_refused_unread(tmp_path):
    path = tmp_path / "x.safetensors"
    with open(path, "wb") as file:
        file.write((100_000_001).to_bytes(8, "little"))
        file.truncate(200_000_000)
    tracemalloc.start()
    with pytest.raises(fp8q.CheckpointError, match="limit of 100 MB"):
        read(path)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 1e6


def test_a_header_of_empty_lists_is_refused_unparsed(tmp_path):
    with pytest.raises(fp8q.CheckpointError, match="too densely"):
        read(write(tmp_path, '{"a":[' + "[]," * 1_000_000 + "[]]}"))


EDITS = st.tuples(st.integers(0, len(HEADER)), st.integers(0, 3), st.text('{}[]",:\\-.0126e au\n\0', max_size=3))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(EDITS, min_size=1, max_size=2))
def test_an_edited_header_is_read_alike_or_refused(tmp_path_factory, edits):
    header = HEADER
    for at, dropped, added in edits:
        header = header[:at] + added + header[at + dropped :]
    read_alike(write(tmp_path_factory.getbasetemp(), header))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["U8", "BF16", "F32", "I64"]), st.lists(st.integers(0, 5), max_size=3))))
def test_a_laid_out_shard_is_valid_and_aligned(tmp_path_factory, specs):
    shard = lay_out("x", [Tensor(f"ü{n}", dtype, tuple(shape)) for n, (dtype, shape) in enumerate(specs)], {"k": "v"})
    path = write(tmp_path_factory.getbasetemp(), shard.header[8:], bytes(shard.size - len(shard.header)))
    assert read_alike(path)
    assert all(tensor.offset % (DTYPE_BITS[tensor.dtype] // 8) == 0 for tensor in read(path).tensors)
