import gzip
import os
import threading

import pytest

import fp8q
from fp8q._inference.text import text_file
from fp8q._inference.text.text_file import TextFile
from tests.models import noise, raw

WESTERN = "A naïve café charges €5 – “really”.\nThe second line is plain.\n" * 3
JAPANESE = "今日は雨が降っているので、家で本を読みます。C:\\books ~ 1\n" * 3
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


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        (WESTERN, "cp1252", "Windows-1252"),
        ("w1 café w22 naïve €5 w3 " * 9, "cp1252", "Windows-1252"),
        ("Plain words come first. " * 50_000 + WESTERN, "cp1252", "Windows-1252"),
        (JAPANESE, "shift_jis", "Shift-JIS"),
        (OTHERS[0], "cp1251", "Windows-1251"),
    ],
    ids=["western", "no language", "late accents", "japanese", "russian"],
)
def test_another_encoding_is_read_and_named(tmp_path, text, encoding, name):
    found, [notice] = read(tmp_path, text.encode(encoding))
    assert found == text and name in notice


def test_ascii_needs_no_notice(tmp_path):
    assert read(tmp_path, b"a +AGE-b c") == ("a +AGE-b c", [])


def test_damage_beyond_the_sample_gets_a_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", 100)
    text, [notice] = read(tmp_path, WESTERN.encode() + b"\xe9 end")
    assert text == WESTERN + "\ufffd end" and "damaged characters" in notice


def test_marks_and_padding_are_dropped(tmp_path):
    content = WESTERN.encode() + b"\0" + WESTERN.encode("utf-8-sig") + b"\x1a" + bytes(500)
    assert read(tmp_path, content) == (WESTERN * 2, [])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_pipe_is_not_judged_by_its_first_write(encoding):
    reader, writer = os.pipe()
    content = f" \n{WESTERN}".encode(encoding)
    os.write(writer, content[:2])
    threading.Timer(0.1, lambda: (os.write(writer, content[2:]), os.close(writer))).start()
    with open(reader):
        assert "".join(TextFile(f"/dev/fd/{reader}").pieces()) == f" \n{WESTERN}"


REFUSED = {
    "nothing": (b"", "empty"),
    "blank": (" \r\n".encode("utf-16"), "empty"),
    "zeros": (bytes(2**21), "binary"),
    "gzip": (gzip.compress(str(list(range(999))).encode(), mtime=0), "binary"),
    "floats": (raw(noise(999).float()), "binary"),
    "pdf": (b"%PDF-1.4\n1 0 obj\n", "binary"),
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
