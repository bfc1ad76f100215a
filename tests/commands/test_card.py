import json
import re
import shlex
import shutil
from pathlib import Path
from typing import get_type_hints

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import fp8q
from fp8q._cli.commands import cli
from fp8q._cli.main import main
from fp8q._commands.command_line import public_arguments, quantize_command
from fp8q._commands.options import QuantizeOptions
from tests.language_models import write_text
from tests.models import contents, llama, noise, save
from tests.test_released import VERSION_1
from tests.verification.editing import MANIFEST, edit_json

TOKEN = "hf_" + "aB3" * 11 + "z"
BODY = "# Café\n\nIt answers questions.\n\n---\n\n    indented code\n"
FRONT = "---\nlicense: apache-2.0\nlanguage:\n- en\n- no\ntags: chat\nbase_model: org/parent\n---\n"


@pytest.fixture
def made(tmp_path):
    """Quantizes a small model that has this card."""

    def make(card=FRONT + BODY, source=tmp_path / "private" / "model", **options):
        save(source, llama(layers=1, hidden=128, mlp=128))
        if card is not None:
            (source / "README.md").write_bytes(card if isinstance(card, bytes) else card.encode())
        return Path(fp8q.quantize(source, tmp_path / "out", fsync=False, **options).output)

    return make


def read(output):
    return (output / "README.md").read_text(encoding="utf-8")


def edit(output, old, new):
    assert old in read(output)
    (output / "README.md").write_text(read(output).replace(old, new, 1), encoding="utf-8")


def test_the_card_describes_the_output_and_changes_nothing_else(made, capsys):
    output = made(scheme="int8-row")
    before, checked = contents(output), fp8q.verify(output)
    assert main(["card", str(output), "--base-model", "org/tuned", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["license"] == "apache-2.0"
    card = ModelCard.load(output / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("org/tuned", "quantized")
    assert card.data.language == ["en", "no"] and "tags: chat\n" in read(output) and card.text.endswith(BODY)
    sizes = f"{checked.output_bytes / 1e3:.1f} kB", f"{checked.input_bytes / 1e3:.1f} kB"
    commands = "fp8q quantize org/tuned -s int8-row -o out", "vllm serve ./out"
    for fact in (*sizes, *commands, f"{checked.sqnr_db:.2f} dB", "is usual for `int8-row`", "based on `org/parent`"):
        assert fact in card.text
    assert re.search(r"\| 8\.\d\d in the quantized tensors", card.text)
    assert contents(output) | {"README.md": b""} == before | {"README.md": b""} and fp8q.verify(output).ok


@pytest.mark.parametrize(
    "saved",
    [
        (FRONT + BODY).encode("utf-8-sig"),
        (FRONT + BODY).replace("\n", "\r\n").encode("utf-16"),
        (FRONT + BODY).replace("\n", "\r\n").encode("cp1252"),
        (FRONT + BODY).replace("\n", "\r"),
        "\n\n" + FRONT + BODY,
        "--- \nlicense: apache-2.0\n---\n" + BODY,
        "---\nlicense: apache-2.0\n\n" + BODY,
        "---\ntitle: a: lost\nlicense: apache-2.0\n---\n" + BODY,
        "---\ntags:\n\t- lost\nlicense: apache-2.0\ndate: 2024-13-01\n---\n" + BODY,
        "---\nlicense: apache-2.0\nx: !!python/name:os.lost\n---\n" + BODY,
    ],
    ids=["BOM", "UTF-16", "1252", "CR", "blank lines", "space", "unclosed", "colon", "tab", "tag"],
)
def test_a_card_keeps_its_licence_and_text_however_it_was_saved(made, saved):
    fp8q.card(output := made(saved))
    first = (output / "README.md").read_bytes()
    assert ModelCard(first.decode()).data.license == "apache-2.0" and read(output).endswith(BODY)
    assert ("lost" in read(output)) == ("lost" in str(saved))
    assert first.count(b"\r\n") == (first.count(b"\n") if "\\r" in str(saved) else 0)
    fp8q.card(output)
    assert (output / "README.md").read_bytes() == first


def test_a_card_in_shift_jis_keeps_its_text(made):
    body = "このモデルは、日本語の文章で追加学習したものです。使い方は以下をご覧ください。\n"
    result = fp8q.card(output := made((FRONT + body).encode("shift_jis")))
    assert read(output).endswith(body) and "was not UTF-8" in result.notices[0]


@pytest.mark.parametrize("saved", [None, "", BODY, "---\n---\n" + BODY, "---\nA motto.\n---\n" + BODY])
def test_a_card_without_metadata_gets_some_and_a_notice(made, saved):
    result = fp8q.card(output := made(saved), base_model="org/tuned")
    assert ModelCard.load(result.path).data.to_dict() == {"base_model": "org/tuned", "base_model_relation": "quantized"}
    assert read(output).endswith((saved or "").removeprefix("---\n---\n")) and "no licence" in result.notices[0]


def test_the_base_model_is_the_source_and_never_its_parent(made, tmp_path):
    result = fp8q.card(output := made())
    assert ModelCard.load(result.path).data.base_model is None and "--base-model" in result.notices[0]
    shutil.rmtree(output)
    result = fp8q.card(made(source=tmp_path / "models--org--tuned" / "snapshots" / ("a" * 40)))
    assert ModelCard.load(result.path).data.base_model == "org/tuned" and not result.notices
    assert result.command == f"fp8q quantize org/tuned --revision {'a' * 40} -o out"


def test_edits_are_kept_and_the_rest_is_brought_up_to_date(made):
    fp8q.card(output := made())
    edit(output, "license: apache-2.0", "license: mit  # agreed\nbase_model: me/tuned")
    edit(output, "<!-- fp8q:usage", "My own words.\n\n<!-- fp8q:usage")
    edit(output, "vllm serve ./out", "vllm serve me/out")
    edit(output, "with this command", "by me")
    assert "recipe is out of date" in "".join(fp8q.card(output).notices)
    assert all(kept in read(output) for kept in ("mit  # agreed", "My own words.", "serve me/out", "by me"))
    assert "(https://huggingface.co/me/tuned)" in read(output) and "quantize me/tuned" not in read(output)
    edit(output, read(output)[read(output).index("## How it") : read(output).index("<!-- /fp8q:recipe")], "")
    assert not fp8q.card(output).notices and "quantize me/tuned" in read(output)


def test_a_requantized_model_does_not_inherit_its_sources_facts(made, tmp_path):
    fp8q.card(first := made(), base_model="org/tuned")
    (first / "fp8q-eval.json").write_text("{}")
    second = Path(fp8q.quantize(first, tmp_path / "again", scheme="nvfp4", fsync=False).output)
    assert fp8q.card(second).base_model is None and not (second / "fp8q-eval.json").exists()
    assert read(second).count("## Accuracy") == 1 and "fp8-row" not in read(second) and "itself" in read(second)


def test_no_local_path_or_token_is_published(made, tmp_path):
    parent, public = "/cluster/alice/llama", "https://example.org/home/page and /tmp/out.wav"
    card = (
        f"---\nlicense: mit\nbase_model: {parent}\n---\nTuned from [{parent}](https://huggingface.co/{parent}) on "
        f"{tmp_path}/private/a.jsonl in /home/alice and C:\\Users\\alice\\run, with token={TOKEN}. See {public}.\n"
    )
    result = fp8q.card(output := made(card, exclude=["/home/alice/notes"]))
    assert result.license == "mit" and public in read(output) and "[path/to/llama]" in read(output)
    assert not any(private in read(output) for private in ("alice", "private", str(tmp_path), TOKEN[-8:]))


def test_names_from_a_checkpoint_stay_text(tmp_path):
    names = ["layers.0.a|b`` <img src=x> [c](d) *e*", "layers.1.\n<!-- /fp8q:summary -->\n```\n# \x1b[2J"]
    tensors = {f"{names[0]}.weight": noise(64, 64), f"{names[1]}.weight": noise(64, 64), names[0]: noise(64)}
    output = tmp_path / "<b>`$(out)`"
    fp8q.quantize(save(tmp_path / "model", tensors, config=None), output, skip=[f"{names[1]}.weight"])
    fp8q.card(output)
    first, page = read(output), MarkdownIt().enable("table").render(ModelCard(read(output)).text)
    assert not any(markup in page for markup in ("<img", "<a ", "<em>", "<b>", "\x1b")) and page.count("<h1>") == 1
    assert page.count("a|b`` &lt;img src=x&gt; [c](d) *e*") == 2
    assert fp8q.card(output) and read(output) == first


def rerun(command, source, tmp_path, text=""):
    places = {"path/to/source": str(source), "path/to/text": str(text)}
    words = [places.get(word, word) for word in shlex.split(command)]
    assert main([*words[1:-1], str(tmp_path / "again"), "--no-fsync", "-q"]) == 0
    return {name: content for name, content in contents(tmp_path / "again").items() if ".safetensors" in name}


def test_the_command_makes_the_same_tensors(made, tmp_path):
    output = made(scheme="W4A16", group_size=32, rules={"*.o_proj": "fp8"}, skip=["*.down_proj"], scales="search")
    assert rerun(fp8q.card(output).command, tmp_path / "private/model", tmp_path).items() < contents(output).items()


def test_the_command_of_a_calibrated_run_fixes_its_tokens(language_model, text, tmp_path):
    options = {"scheme": "nvfp4", "text": text, "sequence_length": 64, "fsync": False}
    output = Path(fp8q.quantize(language_model, tmp_path / "out", **options).output)
    command = fp8q.card(output).command
    assert "--sequence-length 64" in command  # as it was given, though the windows came out shorter
    assert "--max-tokens" in command and text.name not in read(output) and "for calibrated `nvfp4`" in read(output)
    assert rerun(command, language_model, tmp_path, text).items() < contents(output).items()


def test_every_recorded_option_has_the_flag_that_the_card_prints():
    given = dict.fromkeys(get_type_hints(QuantizeOptions), "org/name")
    printed = shlex.split(quantize_command("source", public_arguments(given, given), "output"))
    flags = {flag for parameter in cli.commands["quantize"].params for flag in parameter.opts}
    assert {"--text", "--rule"} < {word for word in printed if word.startswith("-")} <= flags


@pytest.mark.parametrize("name", ["native", "compressed-tensors"])
def test_a_version_1_output_gets_a_card_without_its_source(tmp_path, name, capsys):
    output = shutil.copytree(VERSION_1 / name, tmp_path / name)
    command = fp8q.card(output).command.replace("path/to/importance", "path/to/importance.safetensors")
    words = [word.replace("path/to", str(VERSION_1)) for word in shlex.split(command)]
    assert main([*words[1:], "--dry-run", "--json"]) == 0
    planned, recorded = json.loads(capsys.readouterr().out), json.loads((output / MANIFEST).read_text())
    assert [t["scheme"] for t in planned["tensors"]] == [t["scheme"] for t in recorded["tensors"]]
    assert planned["format"] == name and fp8q.verify(output, checksums_only=True).ok


def test_evals_figures_appear_for_these_weights_only(language_model, text, tmp_path, monkeypatch):
    output = Path(fp8q.quantize(language_model, tmp_path / "out", fsync=False).output)
    write_text(other := tmp_path / "other.txt", 40, seed=1)
    assert fp8q.card(output).evaluations == 0
    runs = [fp8q.evaluate(output, text=file) for file in (text, other, text)]
    assert fp8q.card(output).evaluations == 2 and fp8q.verify(output).ok
    assert all(f"| {kl:.4g} |" in read(output) for run in runs for kl in (run.kl, run.served_kl))

    changed = Path(fp8q.quantize(language_model, tmp_path / "changed", scales="search", fsync=False).output)
    shutil.copy(output / "fp8q-eval.json", changed)
    edit_json(output / "config.json", lambda config: config.update(rms_norm_eps=0.1))
    for folder in (changed, output):
        assert "other weights" in "".join(fp8q.card(folder).notices) and "Top-1" not in read(folder)
    (changed / "fp8q-eval.json").write_text("{")
    assert "damaged" in fp8q.card(changed).notices[0]

    monkeypatch.setattr("os.access", lambda path, mode: not str(path).endswith("fp8q-eval.json"))  # even for root
    assert "will not have these figures" in fp8q.evaluate(changed, text=other).notices[-1]


def test_a_linked_card_is_replaced_and_its_target_left_alone(made, tmp_path):
    output, theirs = made(), tmp_path / "private/model/README.md"
    (output / "README.md").unlink()
    (output / "README.md").symlink_to(theirs)
    fp8q.card(output)
    assert theirs.read_bytes() == (FRONT + BODY).encode() and "## Accuracy" in read(output)


def test_what_a_card_cannot_describe_is_refused(made, tmp_path):
    output = made()
    plain = fp8q.dequantize(output, tmp_path / "plain", fsync=False).output
    shard = output / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"0000")
    before = contents(tmp_path)
    causes = {output: "other weights", plain: "dequantized", tmp_path / "private/model": MANIFEST, "a/b": "no such"}
    for folder, cause in causes.items():
        with pytest.raises(fp8q.Error, match=cause):
            fp8q.card(folder)
    with pytest.raises(fp8q.UsageError, match="Hub id"):
        fp8q.card(output, base_model=str(tmp_path))
    assert contents(tmp_path) == before
