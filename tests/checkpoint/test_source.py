"""Which of a source's files are read, copied and left behind."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from tests.models import CONFIG, contents, llama, noise, save

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
TOKEN = "hf_" + "aB3" * 11 + "z"


def add(folder, *names, text="text"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def plan(source, **options):
    return fp8q.quantize(source, dry_run=True, **options)


def shards_read(location):
    return [shard.name for shard in read_checkpoint(open_folder(location)).shards]


def test_one_file_wins_over_an_index_as_in_transformers(source):
    save(source, llama(1, seed=1))
    result = plan(source)
    assert len(result.tensors) == len(llama(1)) and "vLLM reads the shards" in " ".join(result.notices)
    assert set(result.left_behind) == {INDEX, *SHARDS}


@pytest.mark.parametrize("single", ["model.safetensors", "diffusion_pytorch_model.safetensors"])
def test_an_index_whose_shards_are_gone_is_passed_over(source, single):
    (source / INDEX).rename(source / f"{single}.index.json")
    for shard in SHARDS:
        (source / shard).unlink()
    save_file(llama(), source / single)
    assert shards_read(source) == [single]
    assert fp8q.verify(fp8q.quantize(source).output).ok


def test_an_index_that_names_the_one_file_among_others_decides(source):
    (source / SHARDS[0]).rename(source / "model.safetensors")
    (source / INDEX).write_text((source / INDEX).read_text().replace(SHARDS[0], ".//model.safetensors"))
    assert shards_read(source) == [SHARDS[1], "model.safetensors"]


def test_the_config_can_name_the_weights(source):
    (source / "config.json").write_text(json.dumps(CONFIG | {"transformers_weights": "tuned.safetensors"}))
    with pytest.raises(fp8q.CheckpointError, match=r"transformers_weights names tuned\.safetensors"):
        plan(source)
    save_file(llama(seed=1), source / "tuned.safetensors")
    output = fp8q.quantize(source).output
    assert shards_read(output) == ["tuned.safetensors"] and fp8q.verify(output).ok


def test_a_config_that_defers_to_another_is_refused(source):
    (source / "config.json").write_text(json.dumps(CONFIG | {"configuration_files": ["config.4.0.0.json"]}))
    add(source, "config.4.0.0.json")
    with pytest.raises(fp8q.CheckpointError, match=r"config\.4\.0\.0\.json"):
        plan(source)


def test_two_dots_after_a_link_lead_where_the_system_goes(source, tmp_path):
    far = save(tmp_path / "far/model", llama(1))
    (tmp_path / "link").symlink_to(far)
    result = plan(tmp_path / "link/../model")
    assert len(result.tensors) == len(llama(1)) and result.output == f"{far}-fp8-row"


@pytest.mark.parametrize(
    ("reason", "names"),
    [
        ("a secret", ".env .env.local prod.env id_rsa tls/server.key hf_token.txt token aws-credentials.json"),
        ("hidden", ".bash_history .gitattributes 1_Pooling/.DS_Store"),
        ("a log", "nohup.out slurm-7.out train.log.1 wandb/run-1/config.yaml runs/a/events.out.tfevents.1 log.txt"),
        ("training state", "optimizer.pt rng_state_0.pth training_args.bin checkpoint-500/config.json"),
        ("another form of the weights", "model.pt model.fp16.safetensors tf_model.h5 model.safetensors.bak q4.gguf"),
    ],
)
def test_what_is_left_behind_is_listed_with_its_reason(source, reason, names):
    add(source, *names.split())
    result = plan(source)
    assert result.left_behind == dict.fromkeys(names.split(), reason) and not result.copied


def test_what_a_model_may_need_is_copied(source):
    names = [
        *("spk_dict.pt", "sparse_linear.pt", "mm_projector.bin", "value_head.safetensors", "voices/anna.pt"),
        *("2_Dense/pytorch_model.bin", "speech-lora/adapter_config.json", "additional_chat_templates/tool.jinja"),
        *("special_tokens_map.json", "added_tokens.json", "tokens.txt", "logging.py", "secret_sauce.py", "logo.png"),
    ]
    add(source, *names)
    result = fp8q.quantize(source)
    assert result.copied == sorted(names) and set(names) < set(contents(result.output))
    assert fp8q.verify(result.output).ok


def test_a_copy_of_the_weights_is_known_by_its_size_or_its_safetensors_form(source):
    size = sum((source / shard).stat().st_size for shard in SHARDS)
    add(source, "tuned.pth", "backup/pytorch_model.bin", text="x" * size)
    add(source, "2_Dense/pytorch_model.bin", "2_Dense/model.safetensors")
    assert plan(source).copied == ["2_Dense/model.safetensors"]


@pytest.mark.parametrize("secret", [TOKEN, "-----BEGIN PRIVATE KEY-----\\n" + "Ab0" * 20, "sk-proj-" + "aB-" * 20])
def test_a_file_with_a_secret_inside_is_left_behind_with_a_notice(source, secret):
    add(source, "train.sh", text=f'KEY="{secret}"')
    add(source, "README.md", text=f"hf_{'x' * 34}, hf_hub_download_For_The_Model_In_This_Repo, task-{'aB' * 20}")
    result = plan(source)
    assert result.copied == ["README.md"] and "train.sh" in " ".join(result.notices)


def test_links_bring_parts_of_the_model_and_nothing_else(source, tmp_path):
    add(tmp_path, "pooling/config.json", "data/train.jsonl", ".docker/config.json", ".ssh/work")
    for name, target in {"1_Pooling": "pooling", "data": "data", "d": ".docker", "notes.txt": ".ssh/work"}.items():
        (source / name).symlink_to(tmp_path / target)
    (tmp_path / "pooling/back").symlink_to(source)
    result = plan(source)
    assert result.copied == ["1_Pooling/config.json"]
    assert set(result.left_behind) == {"data/", "d/", "notes.txt", "1_Pooling/back/"}


@pytest.mark.parametrize("glob", ["*.jsonl", "train.jsonl", "data", "./data/", "data/*", "data/raw"])
def test_exclude_matches_names_paths_and_folders(source, glob):
    add(source, "data/raw/train.jsonl", "metadata.json")
    result = plan(source, exclude=[glob])
    assert (result.copied, result.left_behind) == (["metadata.json"], {"data/raw/train.jsonl": "excluded"})
    assert "--exclude" not in " ".join(result.notices)


def test_exclude_never_takes_the_weights_and_says_so(source):
    result = plan(source, exclude=["*.safetensors"])
    assert len(result.tensors) == len(llama()) and "--exclude *.safetensors matches no side file." in result.notices


def test_the_plan_names_both_lists_and_leaves_its_own_log_behind(source):
    add(source, "LICENSE", "train.jsonl", ".env")
    with open(source / "plan.txt", "w") as log:
        command = [sys.executable, "-m", "fp8q", "quantize", source, "--dry-run", "--exclude", "*.jsonl"]
        subprocess.run(command, stdout=log, check=True)
    text = (source / "plan.txt").read_text()
    for line in ("copied     LICENSE\n", ".env (a secret)", "plan.txt (a log)", "train.jsonl (excluded)"):
        assert line in text


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_refused_alone_or_beside_its_base(source, tmp_path, file):
    for folder in (tmp_path / "alone", source):
        add(folder, "adapter_config.json", file)
        with pytest.raises(fp8q.CheckpointError, match="merge_and_unload"):
            plan(folder)
    assert not plan(source, exclude=["adapter_*"]).copied


@pytest.mark.parametrize(
    "name", ["a.q_proj.base_layer.weight", "a.q_proj.lora_A.default.weight", "lora_unet_a.lora_down.weight"]
)
def test_an_unmerged_state_dict_is_refused(tmp_path, name):
    source = save(tmp_path / "model", llama(1) | {name: noise(64, 256)})
    for location in (source, source / "model.safetensors"):
        with pytest.raises(fp8q.CheckpointError, match=f"unmerged adapter .{name}.*merge_and_unload"):
            plan(location)


def test_a_models_own_low_rank_layers_are_no_adapter(tmp_path):
    own = {"model.layers.0.attn.w_lora.lora.0.weight": noise(64, 256)}
    assert len(plan(save(tmp_path / "model", llama(1) | own)).tensors) == len(llama(1)) + 1


def test_a_deleted_working_folder_matters_only_to_relative_paths(source, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    os.rmdir(tmp_path / "gone")
    assert Path(fp8q.quantize(source).output).is_dir()
    with pytest.raises(fp8q.UsageError, match="current folder has been deleted"):
        fp8q.quantize(source, "out")


def test_kernels_compile_in_a_deleted_working_folder(source, tmp_path):
    (tmp_path / "gone").mkdir()
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": str(Path(fp8q.__file__).parents[1]),
    }
    script = "import os, sys, fp8q; os.rmdir(os.getcwd()); fp8q.quantize(sys.argv[1], device='cpu')"
    subprocess.run([sys.executable, "-c", script, source], cwd=tmp_path / "gone", env=environment, check=True)
    assert list((tmp_path / "cache").glob("fp8q-kernels-*/*"))
