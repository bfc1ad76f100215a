import pytest
import torch
import transformers

import fp8q
from fp8q._inference.text.self_text import self_written_windows
from tests.language_models import FAMILIES, WORDS, build, publish

OTHER_CACHES = {
    "qwen2": FAMILIES["llama"] | {"num_attention_heads": 6},  # three heads to a key head
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": len(WORDS), "initializer_range": 0.5},
    "gemma3_text": FAMILIES["llama"] | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(publish(tmp_path_factory.mktemp("model"), build(), bos=True))


def model_of(family):
    if family in FAMILIES:
        return build(family).float().eval()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **OTHER_CACHES[family])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "llava", *OTHER_CACHES])
def test_each_token_is_drawn_from_what_a_pass_with_no_cache_predicts(tokenizer, family):
    model, steps = model_of(family), []
    with model.register_forward_hook(lambda module, inputs, output: steps.append(output.logits[:, -1])):
        windows = self_written_windows(model, tokenizer, 36, 12, seed=0)
    assert windows.shape == (3, 12) and (windows[:, 0] == 1).all()
    expected = model(input_ids=windows, use_cache=False).logits[:, 1:-1]
    torch.testing.assert_close(torch.stack(steps[1:], dim=1), expected, atol=1e-4, rtol=1e-4)


def test_tokens_come_as_often_as_the_model_predicts_them(tokenizer):
    model, wanted = build(vocab_size=100).float().eval(), torch.zeros(100)
    wanted[[5, 6, 90, 99]] = torch.tensor([0.6, 0.3, 0.1, 5.0])  # the tokenizer has no token 99
    model.lm_head.register_forward_hook(lambda module, inputs, logits: wanted.log().expand_as(logits))
    written = self_written_windows(model, tokenizer, 4096, 32, seed=0)[:, 2:]
    assert written.unique().tolist() == [5, 6, 90]
    assert [(written == token).float().mean() for token in (5, 6, 90)] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


def test_the_seed_alone_decides_the_text(tokenizer):
    model, counts = model_of("llama"), []
    state = torch.get_rng_state()
    windows = self_written_windows(model, tokenizer, 40, 8, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    in_twos = self_written_windows(model, tokenizer, 40, 8, seed=1, cache_bytes=2 * 8 * 1024, advance=counts.append)
    assert torch.equal(windows, in_twos) and (sum(counts), counts[1]) == (40, 2)
    assert not torch.equal(windows, self_written_windows(model, tokenizer, 40, 8, seed=2))


def test_a_recurrent_state_counts_towards_the_cache(tokenizer):
    model, counts = model_of("mamba"), []
    state_bytes = 4 * model.config.intermediate_size * (model.config.state_size + model.config.conv_kernel)
    self_written_windows(model, tokenizer, 24, 4, seed=0, cache_bytes=2 * state_bytes, advance=counts.append)
    assert counts[1] == 2  # windows at once, of six


def test_damaged_weights_are_an_error(tokenizer):
    model = model_of("llama").requires_grad_(False)
    model.model.norm.weight[0] = torch.nan
    with pytest.raises(fp8q.CheckpointError, match="NaN"):
        self_written_windows(model, tokenizer, 8, 8, seed=0)
