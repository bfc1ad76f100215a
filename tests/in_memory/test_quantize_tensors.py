"""`fp8q.quantize_tensors`, whose judge is the command."""

import random
import re
import shutil

import pytest
import torch

import fp8q
from fp8q._in_memory import layout
from tests.formats.tiny import save_tiny
from tests.models import CONFIG, llama, noise, save, stored
from tests.ops.conftest import device  # noqa: F401
from tests.planning.releases import (
    DEEPSEEK,
    OWN,
    assert_same_tensors,
    deepseek,
    deepseek_release,
    own_release,
    quantize,
)

ATTENTION = "model.layers.0.self_attn"
Q, K, V = (f"{ATTENTION}.{letter}_proj.weight" for letter in "qkv")
ON_A_GPU = ("fp8-row", "fp8-block", "ue8m0", "fp8-tensor", "mxfp8", "mxfp4", "int4", "nvfp4", "comfyui-nvfp4")
# Triton's interpreter is slow, so it gets only the schemes whose launches no op shares.
INTERPRETED = ("fp8-tensor", "nvfp4", "comfyui-nvfp4")


def written(folder, tensors, release, config=CONFIG):
    return stored(quantize(save(folder / "tuned", tensors, config), folder / "out", like=release).output)


def shuffled(tensors, where="cpu"):
    return [(name, tensors[name].to(where)) for name in random.Random(0).sample(list(tensors), len(tensors))]


def uneven(**sizes):
    """Members of a fused set have different ranges, and one weight is all zeros."""
    tensors = llama(1, seed=1, **sizes)
    return tensors | {K: tensors[K] * 7, f"{ATTENTION}.o_proj.weight": torch.zeros_like(tensors[Q])}


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    return own_release(tmp_path_factory.mktemp("nvfp4"), "nvfp4")


@pytest.mark.parametrize(
    ("name", "where"),
    [*((name, "cpu") for name in OWN), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ON_A_GPU)],
)
def test_the_bytes_are_the_commands(tmp_path, name, where):
    sizes = {"hidden": 2048, "mlp": 384} if where == "cuda" else {}  # small and large weights have different tiles
    tensors, release = uneven(**sizes), own_release(tmp_path, name, **sizes)
    pairs = list(fp8q.quantize_tensors(iter(shuffled(tensors, where)), like=release))
    assert {tensor.device.type for _, tensor in pairs} == {where}
    assert_same_tensors(pairs, written(tmp_path, tensors, release))


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("name", INTERPRETED)
def test_the_gpus_kernels_read_a_sets_scale_from_memory(tmp_path, name, device):  # noqa: F811
    tensors = {Q: noise(64, 64), K: noise(64, 64, seed=1) * 7}
    release = quantize(save(tmp_path / "base", tensors), tmp_path / "release", **OWN[name]).output
    assert_same_tensors(fp8q.quantize_tensors(tensors, like=release), stored(release))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_trainers_parameters_with_stacked_experts_and_partial_blocks(tmp_path, where):
    release = deepseek_release(tmp_path / "release", torch.bfloat16)
    tensors = {name: tensor.float() * 1.001 for name, tensor in deepseek(seed=1).items()}
    expected = written(tmp_path, tensors, release, DEEPSEEK)

    experts = "model.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([tensors.pop(f"{experts}.{expert}.{name}_proj.weight") for expert in range(2)])
        for name in ("gate", "up", "down")
    )
    tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down.mT.contiguous().mT}
    parameters = [(name, torch.nn.Parameter(tensor)) for name, tensor in shuffled(tensors, where)]
    pairs = list(fp8q.quantize_tensors(parameters, like=release))
    assert not any(tensor.requires_grad for _, tensor in pairs)
    assert_same_tensors(pairs, expected)


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize("options", [{"engine": "vllm"}, {"format": "native"}], ids=["split", "whole"])
def test_square_stacks_are_read_the_way_round_that_their_partners_show(tmp_path, inputs_first, options):
    experts = "model.language_model.layers.0.mlp.experts"
    tensors = {f"{experts}.gate_up_proj": noise(2, 128, 128), f"{experts}.down_proj": noise(2, 128, 64, seed=1)}
    tensors = {name: tensor.mT if inputs_first else tensor for name, tensor in tensors.items()}
    config = CONFIG | {"model_type": "qwen3_vl_moe", "architectures": ["Qwen3VLMoeForConditionalGeneration"]}
    release = quantize(save(tmp_path / "base", tensors, config), tmp_path / "release", scheme="nvfp4", **options).output
    assert_same_tensors(written(tmp_path, tensors, release, config).items(), stored(release))
    assert_same_tensors(fp8q.quantize_tensors(tensors, like=release), stored(release))


@pytest.mark.parametrize("name", ["nvfp4", "fp8-row"])
def test_a_set_comes_out_with_its_last_member_and_buffers_may_be_reused(tmp_path, name):
    tensors, release, read = uneven(), own_release(tmp_path, name), []
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()), dtype=torch.bfloat16)

    def gathered():
        for name, tensor in shuffled(tensors):
            read.append(name)
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)

    results = [(name, tensor.clone(), read[-1]) for name, tensor in fp8q.quantize_tensors(gathered(), like=release)]
    assert_same_tensors([result[:2] for result in results], written(tmp_path, tensors, release))
    for name, _, last_read in results:
        weight = re.sub(r"weight_.*", "weight", name)
        sets = [(Q, K, V), [each for each in read if re.search("(gate|up)_proj", each)], [weight]]
        assert last_read == max(next(each for each in sets if weight in each), key=read.index)


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "bert"])
def test_a_transformers_model_has_other_names_than_its_checkpoint(tmp_path, family):
    model = save_tiny(tmp_path / "tuned", family)
    release = quantize(tmp_path / "tuned", tmp_path / "release").output
    assert_same_tensors(fp8q.quantize_tensors(model.state_dict(), like=release), stored(release))
    wrapped = model.named_parameters(prefix="module._orig_mod")
    assert_same_tensors(fp8q.quantize_tensors(wrapped, like=release), stored(release))

    name, parameter = list(model.named_parameters())[-2]
    with pytest.raises(fp8q.UsageError, match=f"{name} has the shape"):
        list(fp8q.quantize_tensors({name: parameter[:1]}, like=release))


class Sharded(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pairs: [pair for pair in pairs if pair[0] != K], f"1 tensor that the pairs lack: {K}"),
        (lambda pairs: [*pairs, (K, noise(128, 256))], f"{K} was passed twice"),
        (lambda pairs: [(f"policy.{K}", noise(128, 256))], f"no tensor policy.{K}.* such as {K}"),
        (lambda pairs: [(K, noise(64, 256))], rf"{K} has the shape \[64, 256\], but \[128, 256\]"),
        (lambda pairs: [(K, noise(128, 256).double())], f"{K} is torch.float64"),
        (lambda pairs: [(K, noise(128, 256) / 0)], f"{K} holds NaN or Inf"),
        (lambda pairs: [(K, noise(128, 256).to("meta"))], f"{K} is a sparse or meta tensor"),
        (lambda pairs: [(K, Sharded._make_wrapper_subclass(Sharded, (128, 256)))], f"{K} is a Sharded"),
        (lambda pairs: [noise(2, 2)], "must be a .name, tensor. pair"),
        (lambda pairs: [(noise(2), K)], r"not \(Tensor, str\)"),
        (lambda pairs: torch.nn.Linear(2, 2), "named_tensors must be"),
    ],
)
def test_bad_pairs_are_explained(nvfp4, change, message):
    with pytest.raises(fp8q.UsageError, match=message):
        list(fp8q.quantize_tensors(change(list(llama(1).items())), like=nvfp4))


def test_the_callers_own_exception_passes_through(nvfp4):
    with pytest.raises(ZeroDivisionError):
        list(fp8q.quantize_tensors(((Q, 1 / 0) for _ in range(1)), like=nvfp4))


def test_the_release_is_read_once_until_it_changes(tmp_path, monkeypatch):
    def scale():
        return dict(fp8q.quantize_tensors(deepseek(), like=release))[f"{ATTENTION}.o_proj.weight_scale_inv"]

    release, reads, read = deepseek_release(tmp_path / "release"), [], layout.open_release
    monkeypatch.setattr(layout, "open_release", lambda like: reads.append(like) or read(like))
    assert torch.equal(scale(), scale()) and len(reads) == 1
    deepseek_release(release, scale_fmt="ue8m0")
    assert (scale().frexp().mantissa == 0.5).all() and len(reads) == 2
    shutil.rmtree(release)
    with pytest.raises(fp8q.CheckpointError, match="no such file"):
        scale()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8-block", "fp8-tensor", "nvfp4", "int4"])
def test_work_goes_to_the_current_stream_with_no_wait(tmp_path, name):
    tensors, release = uneven(), own_release(tmp_path, name)
    on_gpu = {name: tensor.cuda() for name, tensor in tensors.items()}
    inputs = {name: torch.zeros_like(tensor) for name, tensor in on_gpu.items()}
    stream, woken = torch.cuda.Stream(), torch.cuda.Event()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        list(fp8q.quantize_tensors(inputs, like=release))  # loading a kernel may wait, and so may a first allocation
        torch.cuda._sleep(3 * 10**9)  # cycles. A kernel on another stream would run before the copies, and read zeros.
        woken.record()
        for each, tensor in inputs.items():
            tensor.copy_(on_gpu[each])
        pairs = list(fp8q.quantize_tensors(inputs, like=release))
        assert not woken.query()
    stream.synchronize()
    assert_same_tensors(pairs, written(tmp_path, tensors, release))


@pytest.mark.gpu
def test_a_fused_set_may_span_devices(tmp_path, nvfp4):
    tensors = uneven()
    pairs = list(fp8q.quantize_tensors(tensors | {K: tensors[K].cuda()}, like=nvfp4))
    assert all(tensor.is_cuda == name.startswith(K) for name, tensor in pairs)
    assert_same_tensors(pairs, written(tmp_path, tensors, nvfp4))
