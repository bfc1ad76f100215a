import pytest

import fp8q
from fp8q._checkpoint.config import Config
from fp8q._checkpoint.json_text import parse_document


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
def test_a_byte_that_is_not_unicode_is_refused_with_its_place(bom):
    raw = bom + '{"a": "日本語",\n "b": "caf'.encode() + b'\xe9"}'
    with pytest.raises(
        fp8q.CheckpointError, match=f"config.json: byte 0xe9 at offset {len(raw) - 3}, in line 2.*UTF-8"
    ):
        parse_document(raw, "config.json")


def test_a_dense_document_is_refused_in_any_encoding():
    with pytest.raises(fp8q.CheckpointError, match="too densely"):
        parse_document(('{"a":[' + "[]," * 2_000_000 + "[]]}").encode("utf-16"), "config.json")


@pytest.mark.parametrize(
    ("text", "number"), [("64", 64), ("64.0", 64), ("64.5", None), ("Infinity", None), ("true", None)]
)
def test_a_configs_whole_numbers(text, number):
    assert Config(parse_document(f'{{"hidden_size": {text}}}'.encode(), "config.json")).number("hidden_size") == number
