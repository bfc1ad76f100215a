"""Input that must be refused: with a message that says why, and with nothing written or lost."""

import json
import resource
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp8q
from fp8q._kernels import device_choice
from fp8q._output.staging import Staging
from tests.models import CONFIG, contents, llama, noise, run, save

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"
NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def refused(tmp_path):
    def check(source, message, output=tmp_path / "out", **options):
        before = contents(tmp_path), sorted(tmp_path.rglob("*"))
        with pytest.raises(fp8q.Error, match=message) as caught:
            fp8q.quantize(source, output, **options)
        assert str(caught.value).isprintable()
        assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before

    return check


def point(source, tensor, file):
    index = json.loads((source / INDEX).read_text())
    index["weight_map"][tensor] = file
    (source / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("scheme", ["fp8-row", "fp8-tensor", "mxfp8", "int8-col-t", "nvfp4"])
@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_a_weight_that_is_not_finite(tmp_path, refused, scheme, value):
    tensors = llama()
    tensors[NAME][-1, -1] = value
    source = save(tmp_path / "model", tensors)
    refused(source, f"{NAME} holds NaN or Inf.*--skip", scheme=scheme)
    fp8q.quantize(source, tmp_path / "out", scheme=scheme, skip=[NAME])
    assert fp8q.verify(tmp_path / "out").ok


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: (m / SECOND).write_bytes((m / SECOND).read_bytes()[:-1]), f"{SECOND}: cut short.*again"),
        (lambda m: (m / SECOND).write_bytes(b""), f"{SECOND}: cut short.*again"),
        (lambda m: (m / SECOND).unlink(), f"{SECOND} is missing.*again"),
        (lambda m: [(m / name).unlink() for name in (SECOND, INDEX)], f"{SECOND} is missing.*again"),
        (lambda m: [(m / SECOND).unlink(), (m / SECOND).symlink_to("gone")], f"{SECOND}: cannot be read"),
        (lambda m: point(m, "ghost\x1b[2J", FIRST), r"ghost\\x1b\[2J.*again"),
        (lambda m: point(m, NAME, "../x.safetensors"), "leaves the folder"),
        (lambda m: point(m, NAME, str(m / FIRST)), "leaves the folder"),
        (lambda m: (m / FIRST).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda m: save_file(load_file(m / FIRST) | load_file(m / SECOND), m / SECOND), "tensor .* is in both"),
        (lambda m: (m / INDEX).write_text("{}"), f"{INDEX}: it has no weight_map"),
        (lambda m: (m / "config.json").write_text("{,}"), "config.json: not valid JSON"),
        (lambda m: (m / "config.json").write_text('{"a":' * 99 + "1" + "}" * 99), "limit of 64"),
        (shutil.rmtree, "no such file or folder"),
    ],
)
def test_a_broken_source(source, refused, spoil, message):
    spoil(source)
    refused(source, message)


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "empty"), (["pytorch_model.bin"], "pytorch_model.bin but no .safetensors"), (["m.gguf"], "m.gguf but no")],
)
def test_a_folder_without_safetensors(tmp_path, refused, names, message):
    (tmp_path / "model").mkdir()
    for name in names:
        (tmp_path / "model" / name).write_text("x")
    refused(tmp_path / "model", message)


@pytest.mark.parametrize(
    ("declared", "extra", "message"),
    [
        ({"quant_method": "gptq"}, {}, "gptq"),
        ({"quant_method": "awq"}, {}, "awq"),
        ({"load_in_4bit": True}, {}, "bitsandbytes"),
        (None, {"model.layers.0.x.qweight": torch.zeros(8, 8, dtype=torch.int32)}, "GPTQ or AWQ"),
        (None, {NAME: torch.zeros(384, 256).to(torch.float8_e4m3fn)}, f"{NAME} holds FP8"),
    ],
)
def test_a_source_that_is_already_quantized(tmp_path, refused, declared, extra, message):
    refused(save(tmp_path / "model", llama() | extra, CONFIG | {"quantization_config": declared}), message)


def test_fp8qs_own_output(source, refused):
    refused(fp8q.quantize(source).output, "already quantized")


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_output_that_would_destroy_the_source(source, tmp_path, refused, overwrite):
    (tmp_path / "link").symlink_to(source)
    for output in (source, tmp_path, tmp_path / "link", source / "sub" / ".."):
        refused(source, "is the source, or contains it", output, overwrite=overwrite)


def test_an_earlier_output_that_the_source_links_into(source, tmp_path, refused):
    fp8q.quantize(source, tmp_path / "out")
    (source / "config.json").rename(tmp_path / "out/original.json")
    (source / "config.json").symlink_to(tmp_path / "out/original.json")
    refused(source, "is the source, or contains it", overwrite=True)


def test_overwrite_replaces_only_an_earlier_output_and_replaces_it_whole(source, tmp_path, refused):
    fp8q.quantize(save(tmp_path / "other", llama(), shards=3), tmp_path / "out", scheme="int8-row")
    refused(source, "--overwrite")
    fp8q.quantize(source, tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == contents(fp8q.quantize(source).output)
    for output in (tmp_path / "other", tmp_path / "other/config.json"):
        refused(source, "--overwrite", output, overwrite=True)


def test_a_strangers_file_named_like_the_manifest_does_not_allow_overwriting(source, tmp_path, refused):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/fp8q-manifest.json").write_text("{}")
    (tmp_path / "out/thesis.tex").write_text("years of work")
    refused(source, "not an fp8q output", overwrite=True)


def test_a_second_run_on_the_same_output(source, tmp_path, refused, monkeypatch):
    (tmp_path / "out").mkdir()
    with Staging(tmp_path / "out", overwrite=False, durable=False).locked():
        refused(source, "already running")
        monkeypatch.chdir(tmp_path / "out")
        refused(source, "already running", ".")


def test_too_little_space(source, refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1234))
    refused(source, r"needs [\d,]+ bytes .* 1,234 bytes")


def test_cuda_without_a_gpu(source, refused, monkeypatch):
    monkeypatch.setattr(device_choice, "_DRIVER", "no-such-driver.so")
    refused(source, "no NVIDIA GPU.*--device cpu", device="cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["*.down_prj"]}, "down_prj.*matches no tensor.*mlp.down_proj"),
        ({"rules": {"*q_prj": "int8-row"}}, "matches no tensor.*q_proj"),
        ({"skip": ["*"]}, "Nothing is selected"),
        ({"scheme": "fp7"}, "no scheme 'fp7'"),
        ({"schema": "fp8-row"}, "no option 'schema'"),
        ({"device": "tpu"}, "--device must be"),
        ({"max_memory": "lots"}, "takes a size"),
        ({"max_memory": "1kB"}, "Pass --max-memory 1MB"),
        ({"revision": "main"}, "for a Hub id"),
    ],
)
def test_wrong_options(source, refused, options, message):
    refused(source, message, **options)


def test_a_dry_run_onto_the_source_and_a_looping_output(source, tmp_path, refused):
    refused(source, "is the source", source, dry_run=True)
    (tmp_path / "out").symlink_to("out")
    refused(source, "not a folder")


def test_the_memory_that_is_asked_for_is_enough_for_every_tensor(tmp_path, refused):
    """Schemes with the same arithmetic may still be cut differently."""
    widths = (8192, 8192, 4096)
    source = save(tmp_path / "wide", {f"layers.{n}.a.weight": noise(256, w) for n, w in enumerate(widths)}, None)
    options = {"scheme": "mxfp8", "rules": {"*.[02].a": "mxfp8-swizzled"}}
    refused(source, "Pass --max-memory 4MB", max_memory="1MB", **options)
    fp8q.quantize(source, tmp_path / "out", max_memory="4MB", **options)


def test_more_tiny_matrices_than_a_manifest_may_have(tmp_path, refused):
    stacks = {f"layers.0.mlp.experts.{leaf}": noise(20_000, 32, 32) for leaf in ("gate_up_proj", "down_proj")}
    source = save(tmp_path / "stacked", stacks, None)
    refused(source, "past the limit of 100,000", scheme="nvfp4", rules={"*": "nvfp4"})


def test_too_many_open_files_has_its_own_remedy(tmp_path):
    source = save(tmp_path / "sharded", {f"layers.{n}.a.weight": noise(64, 64) for n in range(80)}, None, shards=80)
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))  # noqa: E731
    result = run("quantize", source, "-o", tmp_path / "out", "-s", "int8-row", "--format", "comfyui", preexec_fn=limit)
    assert result.returncode == 2 and "ulimit -n" in result.stderr
