"""Writing gpt-oss's own format, against transformers' decoder."""

import pytest
import torch
import transformers

import fp8q
from tests.formats.tiny import sqnr
from tests.language_models import build, publish
from tests.models import stored
from tests.planning.headers import hollow, layer, plan

STACK = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("gpt-oss") / "model", build("gpt_oss"))


def test_transformers_decodes_the_stacks_as_fp8q_does(source, tmp_path):
    result = fp8q.quantize(source, tmp_path / "out", scheme="mxfp4", engine="vllm", device="cpu", fsync=False)
    assert (result.format, result.engines) == ("mxfp4", ["transformers", "vLLM", "SGLang"])
    assert stored(result.output)[f"{STACK}_blocks"].shape == (4, 192, 2, 16)
    decoding = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.GptOssForCausalLM.from_pretrained(result.output, quantization_config=decoding).state_dict()
    ours = fp8q.load(result.output)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert sqnr(stored(source)[STACK], theirs[STACK]) > 17
    assert fp8q.verify(result.output, device="cpu").problems == []


@pytest.mark.parametrize("options", [{}, {"scheme": "mxfp4"}, {"engine": "vllm"}])
def test_otherwise_the_stacks_are_kept_and_the_warning_gives_the_command(source, options):
    result = plan(source, **options)
    [warning] = [text for text in result.notices if "stacked experts stay" in text]
    assert result.format == "compressed-tensors" and "-s mxfp4" in warning and "--engine vllm" in warning


def test_it_holds_all_of_gpt_osss_experts_and_nothing_else(source, tmp_path):
    for skipped in (STACK, "*.experts.*"):
        with pytest.raises(fp8q.UsageError, match="None may be skipped"):
            plan(source, format="mxfp4", skip=[skipped])
    with pytest.raises(fp8q.UsageError, match="holds only experts"):
        plan(source, format="mxfp4", rules=["*.o_proj=mxfp4"])
    with pytest.raises(fp8q.UsageError, match="only for the model type gpt_oss"):
        plan(hollow(tmp_path / "llama", layer()), format="mxfp4")
