import gzip
import os

import pytest

import fp8q
from fp8q._inference.text_file import TextFile
from tests.models import noise, raw

WESTERN = "A naïve café charges €5 – “really”.\nThe second line is plain.\n" * 3
OTHERS = ["Съешь ещё этих мягких булок.\n" * 3, "春眠不觉晓，处处闻啼鸟。夜来风雨声，花落知多少。\n" * 3]


def read(tmp_path, content):
    (tmp_path / "text.txt").write_bytes(content)
    file = TextFile(tmp_path / "text.txt")
    return "".join(file.pieces()), file.notices


@pytest.mark.parametrize("text", [WESTERN, *OTHERS], ids=["western", "russian", "chinese"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_reads_alike_however_it_is_saved(tmp_path, text, line_end, encoding):
    assert read(tmp_path, text.replace("\n", line_end).encode(encoding)) == (text, [])


def test_windows_1252_is_read_with_a_notice(tmp_path):
    text, [notice] = read(tmp_path, WESTERN.encode("cp1252"))
    assert text == WESTERN and "Windows-1252" in notice


def test_one_bad_byte_does_not_change_the_encoding(tmp_path):
    text, [notice] = read(tmp_path, WESTERN.encode() + b"\xe9 end")
    assert text == WESTERN + "\ufffd end" and "not UTF-8" in notice


def test_marks_and_padding_are_dropped(tmp_path):
    content = WESTERN.encode() + b"\0" + WESTERN.encode("utf-8-sig") + b"\x1a" + bytes(500)
    assert read(tmp_path, content) == (WESTERN * 2, [])


def test_a_pipe_is_read():
    reader, writer = os.pipe()
    with open(writer, "wb") as file:
        file.write(WESTERN.encode("utf-16"))
    with open(reader):
        assert "".join(TextFile(f"/dev/fd/{reader}").pieces()) == WESTERN


REFUSED = {
    "nothing": (b"", "empty"),
    "blank": (" \r\n".encode("utf-16"), "empty"),
    "zeros": (bytes(2**21), "binary"),
    "gzip": (gzip.compress(str(list(range(999))).encode(), mtime=0), "binary"),
    "floats": (raw(noise(999).float()), "binary"),
    "pdf": (b"%PDF-1.4\n1 0 obj\n", "binary"),
    "cp1251": (OTHERS[0].encode("cp1251"), "Save it as UTF-8"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_no_text_is_refused(tmp_path, kind):
    content, message = REFUSED[kind]
    with pytest.raises(fp8q.UsageError, match=f"text.txt: .*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["absent.txt", "."])
def test_what_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(fp8q.UsageError, match="cannot be read"):
        list(TextFile(tmp_path / name).pieces())
