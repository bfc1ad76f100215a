"""The scale search and importance files, through the public functions."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fp8q
from fp8q._schemes import SCHEMES
from tests.language_models import build, publish, write_text
from tests.models import stored
from tests.reference import blocks

SEARCHED = ["fp8-row", "fp8-block", "fp8-group", "mxfp8", "int8-row", "nvfp4", "mxfp4", "int4"]
NAME = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """A model with heavy-tailed weights and a few loud channels, as trained ones have, and its importance file."""
    folder, model = (
        tmp_path_factory.mktemp("search"),
        build(hidden_size=128, intermediate_size=256, num_hidden_layers=1),
    )
    for parameter in model.model.layers.parameters():
        parameter.data *= torch.randn(parameter.shape).mul(1 if parameter.ndim == 1 else 0.4).exp()
    source = publish(folder / "model", model)
    write_text(folder / "text.txt", 300)
    return source, fp8q.calibrate(source, folder / "importance.safetensors", text=folder / "text.txt").output


def block_errors(source, output, scheme, importance=None):
    originals, restored = stored(source), fp8q.load(output.output, torch.float32)
    errors = []
    for name in (tensor.name for tensor in output.tensors if tensor.scheme == scheme):
        squares = (originals[name].double() - restored[name].double()) ** 2 * (importance[name] if importance else 1)
        errors.append(blocks(squares, SCHEMES[scheme].block).sum((1, 3)).flatten())
    return torch.cat(errors)


@pytest.mark.parametrize("scheme", SEARCHED)
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_no_block_is_worse_than_with_absmax(tmp_path, calibrated, scheme, weighted):
    source, file = calibrated
    importance = load_file(file) if weighted else None
    absmax = fp8q.quantize(source, tmp_path / "absmax", scheme=scheme, fsync=False)
    options = {"importance": file} if weighted else {"scales": "search"}
    search = fp8q.quantize(source, tmp_path / "search", scheme=scheme, fsync=False, **options)
    before, after = (block_errors(source, output, scheme, importance) for output in (absmax, search))
    assert (after <= before).all()
    assert after.sum() < before.sum() or scheme == "mxfp8"  # whose scales only shift exponents
    assert fp8q.verify(search.output).problems == []


@pytest.mark.parametrize("scheme", ["fp8-row", "nvfp4"])
def test_importance_beats_the_plain_search_on_other_text(tmp_path, calibrated, scheme):
    source, file = calibrated
    write_text(tmp_path / "other.txt", 1000, seed=1)
    plain, weighted = (
        fp8q.evaluate(fp8q.quantize(source, tmp_path / name, scheme=scheme, **o).output, text=tmp_path / "other.txt").kl
        for name, o in {"plain": {"scales": "search"}, "weighted": {"importance": file}}.items()
    )
    assert weighted < 0.9 * plain


@pytest.mark.parametrize("changes", [{"seed": 1}, {"num_hidden_layers": 3}], ids=["same shapes", "other shapes"])
def test_a_file_from_another_model_is_refused(tmp_path, language_model, text, changes):
    file = fp8q.calibrate(language_model, tmp_path / "importance.safetensors", text=text).output
    with pytest.raises(fp8q.CheckpointError, match="another model"):
        fp8q.quantize(publish(tmp_path / "other", build(**changes)), tmp_path / "output", importance=file)
    assert not (tmp_path / "output").exists()


def test_a_file_still_fits_its_model_in_other_shards(tmp_path, language_model, text):
    file = fp8q.calibrate(language_model, tmp_path / "importance.safetensors", text=text).output
    build().save_pretrained(tmp_path / "sharded", max_shard_size="50kB")
    assert fp8q.quantize(tmp_path / "sharded", importance=file, dry_run=True).notices == []


@pytest.mark.parametrize(
    ("values", "message"),
    [(torch.ones(3), "is not F32"), (-torch.ones(256), "negative"), (torch.full([256], torch.nan), "NaN")],
)
def test_a_damaged_file_is_refused(tmp_path, calibrated, values, message):
    source, file = calibrated
    save_file(load_file(file) | {NAME: values}, tmp_path / "damaged", safe_open(file, "pt").metadata())
    with pytest.raises(fp8q.CheckpointError, match=f"{NAME} .*{message}"):
        fp8q.quantize(source, tmp_path / "output", importance=tmp_path / "damaged")
