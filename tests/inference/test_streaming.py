"""The streamed model against the same checkpoint loaded whole by transformers."""

import gc
import weakref
from contextlib import closing

import pytest
import torch
import transformers

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._formats.reading import read_model
from fp8q._inference.absent import Absent
from fp8q._inference.architecture import find_architecture
from fp8q._inference.streaming import Finished, Pause, StreamedModel
from tests.language_models import FAMILIES, build, publish
from tests.models import stored

GENERATOR = torch.Generator().manual_seed(0)
BATCHES = [torch.randint(2, 96, shape, generator=GENERATOR) for shape in [(2, 20), (1, 20), (1, 3)]]
SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 16,
}


def streamed(folder, budget=None, dtype=torch.float32, **options):
    model = read_model(read_checkpoint(open_folder(folder)))
    return StreamedModel(model, find_architecture(model.checkpoint), torch.device("cpu"), dtype, budget, **options)


def whole_logits(folder, weights=None, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(
        None, config=config, state_dict=weights or stored(folder), dtype=dtype, experts_implementation="eager"
    )
    with torch.no_grad():
        return [model(input_ids=batch).logits for batch in BATCHES]


def streamed_logits(model):
    with model:
        events = model.run(BATCHES, pause_at={place.module for place in model.places.values()})
        return [event.logits for event in events if isinstance(event, Finished)]


def loaded_bytes(model):
    return sum(value.nbytes for value in model.module.state_dict().values() if not isinstance(value, Absent))


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_stream_equals_the_whole_model_with_its_weights(tmp_path, family, budget):
    source = publish(tmp_path, build(family))
    changed, logits = {name: value.float() for name, value in stored(source).items()}, {True: [], False: []}
    with streamed(source, budget) as model:
        for event in model.run(BATCHES, {place.module for place in model.places.values()}, with_source=True):
            if isinstance(event, Finished):
                logits[event.replaced].append(event.logits)
                continue
            assert [call.batch for call in event.calls] == [call.batch for call in event.source_calls] == [0, 1, 2]
            for name in event.weights:
                if ".layers." not in name and ".h." not in name:
                    continue
                in_part = event.experts and changed[name].ndim == 3
                value = changed[name][event.experts.start : event.experts.stop] if in_part else changed[name]
                assert torch.equal(model.weight(name), value)
                model.replace({name: value.add_(torch.randn(value.shape, generator=GENERATOR), alpha=0.01)})
    torch.testing.assert_close(logits[False], whole_logits(source))
    torch.testing.assert_close(logits[True], whole_logits(source, changed))
    assert not torch.allclose(logits[True][0], logits[False][0], atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_layers_keep_their_masks_shared_keys_and_extra_inputs(tmp_path, family, dtype):
    config = transformers.AutoConfig.for_model(family, **FAMILIES["llama"] | SHARED_KV | {"tie_word_embeddings": True})
    source = publish(tmp_path, transformers.AutoModelForCausalLM.from_config(config))
    logits = streamed_logits(streamed(source, dtype=dtype))
    torch.testing.assert_close(logits, whole_logits(source, dtype=dtype))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("recurrent_gemma", {"lru_width": 64, "block_types": ["recurrent", "attention"]}),  # state on its modules
        ("mamba2", {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 8}),  # Infinity in its config
    ],
)
def test_recurrent_models_run(tmp_path, family, changes):
    config = transformers.AutoConfig.for_model(family, **FAMILIES["llama"] | changes | {"tie_word_embeddings": True})
    source = publish(tmp_path, transformers.AutoModelForCausalLM.from_config(config))
    torch.testing.assert_close(streamed_logits(streamed(source)), whole_logits(source))


@pytest.mark.parametrize(
    ("family", "scheme", "format"),
    [("mixtral", "fp8-row", "auto"), ("gpt_oss", "nvfp4", "native"), ("llama4_text", "fp8-row", "auto")],
)
def test_a_quantized_source_runs_in_parts(tmp_path, family, scheme, format):
    source = publish(tmp_path / "model", build(family))
    output = fp8q.quantize(source, scheme=scheme, format=format, fsync=False).output
    torch.testing.assert_close(streamed_logits(streamed(output, 1)), whole_logits(source, fp8q.load(output)))


def test_one_layer_is_loaded_whatever_the_depth_and_the_last_is_freed(tmp_path):
    model = streamed(publish(tmp_path, build(num_hidden_layers=6)))
    layers, earlier = [f"model.layers.{n}" for n in range(6)], []
    with model:
        for event in model.run(BATCHES, layers):
            if isinstance(event, Pause):
                assert loaded_bytes(model) == sum(value.nbytes for value in event.module.parameters())
                assert not any(reference() is not None for reference in earlier)
                earlier.append(weakref.ref(event.module.mlp.up_proj.weight.untyped_storage()))
        assert (len(earlier), loaded_bytes(model)) == (6, 0)


def test_the_budget_decides_the_parts_and_the_reading_ahead(tmp_path):
    model = streamed(publish(tmp_path, build("mixtral")))
    expert, rest = 3 * 64 * 96 * 4, (4 * 64 * 64 + 2 * 64 + 4 * 64) * 4
    layer = rest + 4 * expert
    assert (model.plan.bytes, model.plan.stacks) == (2 * layer, {})
    model.limit(layer)
    assert (model.plan.bytes, model.plan.stacks) == (layer, {}) and "model.layers.1" not in model.plan.prefetched
    model.limit(layer - 1)
    assert model.plan.stacks["model.layers.1.mlp.experts"].parts == [range(3), range(3, 4)]
    with model:
        for event in model.run(BATCHES, ["model.layers.1.mlp.experts"]):
            if isinstance(event, Pause):
                hidden, chosen, _ = event.calls[0].inputs
                assert (hidden.shape, chosen.shape, len(event.weights)) == ((40, 64), (40, 1), 3 * len(event.experts))
                assert len(model.parameter("model.layers.1.mlp.experts.down_proj")) == len(event.experts)


def test_a_place_is_the_weights_slice_of_its_stacked_parameter(tmp_path):
    source = publish(tmp_path, whole := build("mixtral"))
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    place = streamed(source).places[name]
    assert (place.parameters, place.expert) == (("model.layers.1.mlp.experts.gate_up_proj",), 2)
    assert torch.equal(place.slice.of(whole.get_parameter(place.parameters[0])), stored(source)[name])


def test_text_pauses_only_at_the_language_models_weights(tmp_path):
    source = publish(tmp_path, build("llava"))
    with streamed(source) as model:
        events = model.run(BATCHES, {place.module for place in model.places.values()})
        reached = {name for event in events if isinstance(event, Pause) for name in event.weights}
    assert reached == {name for name in stored(source) if name.startswith("language_model.")}


def test_stopping_early_frees_everything_and_the_model_runs_again(language_model):
    gc.disable()
    try:
        with streamed(language_model) as model:
            with closing(model.run(BATCHES, ["model.layers.1.mlp.down_proj"])) as events:
                activations = weakref.ref(next(events).calls[0].inputs[0])
                assert torch.is_grad_enabled() and activations() is not None
            assert activations() is None and loaded_bytes(model) == 0
            torch.testing.assert_close([event.logits for event in model.run(BATCHES)], whole_logits(language_model))
    finally:
        gc.enable()


def test_the_callers_torch_modes_change_nothing(language_model):
    with torch.inference_mode(), torch.autocast("cpu"):
        logits = streamed_logits(streamed(language_model))
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(logits, whole_logits(language_model))


def test_a_parameter_used_outside_its_module_is_loaded_then(language_model):
    with streamed(language_model) as model:
        assert torch.equal(model.module.lm_head.weight.T * 1, stored(language_model)["lm_head.weight"].float().T)


@pytest.mark.parametrize("budget", [None, 1])
def test_a_resident_model_generates(tmp_path, budget):
    source = publish(tmp_path, build("mixtral"))
    options = {"do_sample": False, "max_new_tokens": 4}
    expected = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with streamed(source, budget, experts_implementation="grouped_mm") as model, model.resident() as resident:
        assert torch.equal(resident.generate(BATCHES[0], **options), expected.generate(BATCHES[0], **options))
