import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import fp8q
from fp8q._inference.architecture import Architecture
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.text.tokens import start_tokens
from fp8q._inference.text.windows import calibration_windows, tokenized
from tests.language_models import build, load_fp32, publish, write_text

VOCABULARY = ["<unk>", "<s>", "<go>", "<turn>", "user", "assistant", "2025", "café", *map(str, range(100))]
TURNS = "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} {% endfor %}"
CHAT = [{"role": "user", "content": "1 café"}, {"role": "assistant", "content": "2"}]


def architecture(start="", template=None, bos="<s>"):
    """A tokenizer of whole words that puts `start` before a text, and a config with 512 positions."""
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(f"{start} $A".strip(), None, [("<s>", 1), ("<go>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, chat_template=template)
    return Architecture(None, transformers.LlamaConfig(max_position_embeddings=512), tokenizer)


def saved(tmp_path, content, name="text.txt", encoding="utf-8"):
    if not isinstance(content, str):
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
    (tmp_path / name).write_bytes(content.encode(encoding))
    return TextFile(tmp_path / name)


def words(batches):
    return [" ".join(VOCABULARY[token] for token in window) for batch in batches for window in batch]


def windows_of(text, model, max_tokens=None, length=None):
    with tokenized(text, model, max_tokens, length) as windows:
        return words(windows.batches(2))


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("", ["0 1 2 3", "3 4"]),
        ("<s>", ["<s> 0 1 2", "<s> 3 4"]),
        ("<s> <go>", ["<s> <go> 0 1", "<s> <go> 2 3", "<s> <go> 4"]),
    ],
)
@pytest.mark.parametrize("copies", [0, 1, 2])
def test_each_window_has_the_start_tokens_once(tmp_path, start, expected, copies):
    text = saved(tmp_path, f"{start} " * copies + "0 1 2 3 4")
    assert windows_of(text, architecture(start), length=3) == expected


@pytest.mark.parametrize(
    ("template", "bos", "expected"),
    [("<s> " + TURNS, "<s>", [1]), (TURNS, "<turn>", []), (TURNS, "<s>", []), ("{{ 1 / 0 }}", "<s>", [])],
)
def test_a_bos_that_only_the_template_adds_is_a_start_token(template, bos, expected):
    assert start_tokens(architecture("", template, bos).tokenizer) == expected


@pytest.mark.parametrize(
    ("start", "max_tokens", "shape"),
    [("", 64, (4, 16)), ("<s>", 64, (4, 16)), ("<s> <go>", 64, (4, 16)), ("<s>", 20, (2, 10)), ("<s>", None, (7, 14))],
)
def test_calibration_windows_are_equal_and_take_the_text_in_order(tmp_path, start, max_tokens, shape):
    text = saved(tmp_path, " ".join(map(str, range(100))))
    inputs = calibration_windows(text, architecture(start), max_tokens, 16)
    share, step = shape[1] - len(start.split()), shape[1] - len(start.split()) + bool(start)
    rows = [" ".join([*start.split(), *map(str, range(n * step, n * step + share))]) for n in range(shape[0])]
    assert words([inputs]) == rows and inputs.dtype == torch.int64
    assert f"only {inputs.numel()} tokens" in text.notices[0]


@pytest.mark.parametrize(("length", "message"), [(513, "at most 512"), (2, "2 start tokens")])
def test_a_length_that_the_model_cannot_take_is_refused(tmp_path, length, message):
    with pytest.raises(fp8q.UsageError, match=message):
        windows_of(saved(tmp_path, "1 2 3"), architecture("<s> <go>"), length=length)


@pytest.mark.parametrize("name", ["chat.jsonl", "unnamed"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_jsonl_gives_its_texts_and_its_chats_in_the_template(tmp_path, name, encoding):
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "5"}]}]
    records = [{"text": "3", "id": 9}, {"text": ""}, {"text": "4"}, {"messages": CHAT}, {"messages": parts}]
    text = saved(tmp_path, records, name, encoding)
    expected = "<s> 3 4 <turn> user 1 café <turn> assistant 2 <turn> user 5"
    assert windows_of(text, architecture("<s>", "<s> " + TURNS)) == [expected]


def test_a_template_sees_tools_and_the_same_date_every_day(tmp_path):
    template = "{{ strftime_now('%B %d, %Y').split()[-1] }} {{ tools[0].name }} {{ messages[0].tool_calls[0].name }}"
    record = {"messages": [{"role": "assistant", "tool_calls": [{"name": "8"}]}], "tools": [{"name": "7"}]}
    assert windows_of(saved(tmp_path, [record]), architecture("<s>", template)) == ["<s> 2025 7 8"]


@pytest.mark.parametrize(
    ("line", "template", "message"),
    [
        ('{"text": "1', TURNS, "not JSON"),
        ('{"prompt": "1"}', TURNS, 'has "prompt", but neither'),
        ('{"text": 1}', TURNS, "text"),
        ("[1]", TURNS, "Expected `object`"),
        ('{"messages": [{"from": "human"}]}', TURNS, "role"),
        (json.dumps({"messages": CHAT}), None, "no chat template"),
        (json.dumps({"messages": CHAT}), "{{ raise_exception('Roles must alternate') }}", "must alternate"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, template, message):
    text = saved(tmp_path, '{"text": "1 2"}\r\n\r\n' + line)
    with pytest.raises(fp8q.UsageError, match=f"text.txt, line 3: .*{message}"):
        windows_of(text, architecture("", template))


def test_other_json_is_plain_text_with_a_notice(tmp_path):
    text = saved(tmp_path, json.dumps([{"text": "1"}], indent=2), "texts.json")
    assert len(windows_of(text, architecture())) == 1 and "read as plain text" in text.notices[0]


def test_eval_and_calibrate_take_a_chat_and_a_sequence_length(tmp_path):
    source, tokens = publish(tmp_path / "model", build(), bos=True), write_text(tmp_path / "text.txt", 20)
    (source / "chat_template.jinja").write_text("<s> {{ messages[0].content }}")
    chat = saved(
        tmp_path, [{"messages": [{"role": "user", "content": (tmp_path / "text.txt").read_text()}]}], "c"
    ).label
    inputs = torch.cat([torch.ones(4, 1, dtype=torch.int64), tokens.view(4, 5)[:, :-1]], 1)
    loss = torch.nn.functional.cross_entropy(load_fp32(source)(inputs).logits.flatten(0, 1), tokens)
    result = fp8q.evaluate(fp8q.quantize(source).output, text=chat, sequence_length=5)
    assert (result.tokens, result.source_perplexity) == (20, pytest.approx(loss.exp().item(), rel=1e-4))
    calibration = fp8q.calibrate(source, tmp_path / "importance", text=chat, sequence_length=5)
    assert calibration.tokens == 20 and "only 20 tokens" in calibration.notices[0]
