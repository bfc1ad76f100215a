"""Hub ids as sources, against a mock Hub."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants, hf_hub_download

import fp8q
from fp8q._checkpoint import hub_client
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from tests.checkpoint.mock_hub import MODEL, point_at, serving
from tests.models import contents, llama, noise, run, save

MANIFEST = "fp8q-manifest.json"
SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
SECRET = "hf_neverShown"


@pytest.fixture
def model(tmp_path):
    folder = save(tmp_path / "model", llama(), shards=3)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "empty.txt").touch()
    (folder / "pytorch_model.bin").write_bytes(b"pickle")
    (folder / "onnx").mkdir()
    (folder / "onnx/model.onnx").write_bytes(b"graph")
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving() as hub:
        hub.publish(model)
        point_at(hub, tmp_path / "home", monkeypatch)
        yield hub


def assert_made_from(output, model):
    made, expected = contents(output), contents(fp8q.quantize(model, overwrite=True).output)
    assert json.loads(made.pop(MANIFEST))["tensors"] == json.loads(expected.pop(MANIFEST))["tensors"]
    assert made == expected


def snapshot(hub, tmp_path):
    return tmp_path / "home/hub/models--acme--tiny/snapshots" / hub.refs["main"]


@pytest.mark.parametrize("plain", [False, True], ids=["hub", "simple mirror"])
def test_a_hub_id_gives_the_bytes_of_its_folder(hub, model, tmp_path, plain):
    hub.plain = plain
    output = tmp_path / "tiny-fp8-row"
    assert fp8q.quantize(MODEL).output == str(output)
    assert_made_from(output, model)
    assert json.loads((output / MANIFEST).read_text())["source"] == {"hub_id": MODEL, "commit": hub.refs["main"]}
    assert not {"pytorch_model.bin", "onnx/model.onnx"} & set(hub.sent)


@pytest.mark.parametrize("plain", [False, True], ids=["hub", "simple mirror"])
def test_a_subfolder_of_a_hub_model_is_a_source(hub, model, tmp_path, monkeypatch, plain):
    hub.plain = plain
    shutil.copytree(model, tmp_path / "pipeline/transformer")
    hub.publish(tmp_path / "pipeline", extra={"model_index.json": b"{}"})
    with pytest.raises(fp8q.CheckpointError, match="has no folder unet/"):
        fp8q.quantize(f"{MODEL}/unet")
    fp8q.quantize(f"{MODEL}/transformer")
    assert_made_from(tmp_path / "tiny-transformer-fp8-row", model)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fp8q.verify("tiny-transformer-fp8-row").ok


def test_the_cache_is_shared_with_huggingface_hub(hub):
    hf_hub_download(MODEL, SHARDS[0], endpoint=hub.url)
    hub.sent.clear()
    fp8q.quantize(MODEL)
    assert SHARDS[0] not in hub.sent
    assert hf_hub_download(MODEL, SHARDS[1], local_files_only=True)


@pytest.mark.parametrize("look", [fp8q.inspect, lambda name: fp8q.quantize(name, dry_run=True)], ids=["inspect", "dry"])
def test_looking_fetches_only_headers_the_index_and_the_config(hub, model, tmp_path, look):
    assert len(look(MODEL).tensors) == len(llama())
    assert set(hub.sent) == {*SHARDS, "config.json", "model.safetensors.index.json"}
    for shard in SHARDS:
        assert hub.sent[shard] < int.from_bytes((model / shard).read_bytes()[:8], "little") + 64
    assert not list(tmp_path.glob("home/hub/*"))


def test_a_revision_is_pinned_and_verify_finds_it_after_the_branch_moves(hub, tmp_path):
    other = save(tmp_path / "other", llama(seed=1))
    commit = hub.publish(other, "refs/pr/1")
    fp8q.quantize(MODEL, "out", revision="refs/pr/1")
    assert_made_from(tmp_path / "out", other)
    hub.refs["refs/pr/1"] = hub.refs["main"]
    shutil.rmtree(tmp_path / "home")
    result = fp8q.verify("out")
    assert result.ok and result.source == MODEL
    assert fp8q.quantize(MODEL, "again", revision=commit).sqnr_db == pytest.approx(result.sqnr_db)


def test_verify_takes_a_hub_id_as_the_output(hub, tmp_path):
    fp8q.quantize(MODEL, "out")
    hub.publish(tmp_path / "out")
    assert fp8q.verify(MODEL).ok
    shard = (tmp_path / "out" / SHARDS[1]).read_bytes()
    hub.publish(tmp_path / "out", extra={SHARDS[1]: shard[:-1] + bytes([shard[-1] ^ 1])})
    assert SHARDS[1] in fp8q.verify(MODEL, checksums_only=True).problems[0]


def test_shards_are_quantized_while_later_ones_download(hub, model, tmp_path):
    hub.held = {SHARDS[2]}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(fp8q.quantize, MODEL, "out")
        deadline = time.monotonic() + 90
        while len(list(tmp_path.glob(".out*/parts/*.journal"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        overlapped = time.monotonic() < deadline and not running.done()
        hub.release.set()
        running.result()
    assert overlapped
    assert_made_from(tmp_path / "out", model)


def test_a_dropped_download_resumes_without_a_word(hub, tmp_path):
    big = save(tmp_path / "big", llama() | {"model.layers.1.mlp.up_proj.weight": noise(32768, 256)})
    hub.publish(big)
    hub.drops["model.safetensors"] = [12 * 2**20]
    result = run("quantize", MODEL, "-o", "out", "--quiet", "--json")
    assert result.stderr.splitlines() == [f"fp8q: {notice}" for notice in json.loads(result.stdout)["notices"]]
    first, second = (start for name, start in hub.starts if name == "model.safetensors")
    assert first == 0 < second
    assert_made_from(tmp_path / "out", big)


def test_retries_are_bounded_and_the_next_run_carries_on(hub, model, tmp_path, monkeypatch):
    hub.drops[SHARDS[2]] = [100] * 1000
    with monkeypatch.context() as patch, pytest.raises(fp8q.CheckpointError, match=f"{SHARDS[2]} was not fetched"):
        patch.setattr(time, "sleep", lambda seconds: None)
        fp8q.quantize(MODEL, "out")
    assert len(hub.drops.pop(SHARDS[2])) > 950
    assert fp8q.quantize(MODEL, "out").resumed_bytes
    assert_made_from(tmp_path / "out", model)


@pytest.mark.parametrize("stalled", ["header", "download"])
def test_ctrl_c_does_not_wait_for_the_network(hub, tmp_path, stalled):
    hub.held, hub.hold_ranges = {SHARDS[0]}, stalled == "header"
    with subprocess.Popen([sys.executable, "-m", "fp8q", "quantize", MODEL, "--quiet"]) as process:
        assert hub.holding.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(2) == 130
    hub.release.set()
    fp8q.quantize(MODEL)
    assert not list(tmp_path.glob("home/**/*.incomplete"))


@pytest.mark.parametrize("how", ["HF_HUB_OFFLINE", "unreachable", "failing"])
def test_what_fp8q_downloaded_serves_offline(hub, tmp_path, monkeypatch, how):
    fp8q.quantize(MODEL, "online")
    if how == "unreachable":
        hub.stop()
    hub.status = 503 if how == "failing" else 400
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "HF_HUB_OFFLINE")
    assert fp8q.quantize(MODEL, "offline").notices[0].startswith("Offline: ")
    assert contents(tmp_path / "offline") == contents(tmp_path / "online")
    assert fp8q.verify("online").ok


@pytest.mark.parametrize(
    ("arguments", "state", "environment", "said"),
    [
        (["my-modle"], {}, {}, "my-modle: no such file or folder, and no model"),
        ([MODEL], {"status": 403}, {}, "hf auth login"),
        ([MODEL], {"status": 404}, {}, "Check the name"),
        ([MODEL], {"status": 503}, {}, "cannot be reached (HTTP 503)"),
        ([MODEL], {"status": 200}, {}, "HF_ENDPOINT"),
        ([MODEL, "--revision", "v9"], {}, {}, "has no revision v9"),
        ([MODEL], {"token": "right"}, {"HF_TOKEN": ""}, "is gated"),
        ([MODEL], {"token": "right"}, {}, "is gated"),
        ([MODEL], {}, {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_model_out_of_reach_is_refused_in_one_line(hub, arguments, state, environment, said):
    vars(hub).update(state)
    result = run("quantize", *arguments, env=os.environ | {"HF_TOKEN": SECRET} | environment)
    assert result.returncode == 2
    assert said in result.stderr and result.stderr.count("\n") == 1 and SECRET not in result.stderr


def test_a_rate_limit_is_waited_out_as_told_and_announced(hub, monkeypatch, caplog):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setattr(logging.getLogger("fp8q"), "propagate", True)
    hub.limited = 2
    assert len(fp8q.inspect(MODEL).tensors) == len(llama())
    assert waits == [41, 41]
    assert "Rate limited. Waiting 41" in caplog.text and hub.url not in caplog.text


def test_a_lasting_rate_limit_is_named_and_never_served_from_the_cache(hub, tmp_path, monkeypatch):
    fp8q.quantize(MODEL, "earlier")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.limited = 1000
    for command in (lambda: fp8q.quantize(MODEL, "out"), lambda: fp8q.verify(MODEL, "earlier")):
        with pytest.raises(fp8q.CheckpointError, match=r"rate limit .*429"):
            command()


def test_a_bug_is_not_blamed_on_the_network(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "hf_hub_url", lambda *arguments, **options: {}["bug"])
    with pytest.raises(KeyError):
        read_checkpoint(open_folder(MODEL))


def test_the_token_opens_a_gated_model_and_is_not_recorded(hub, tmp_path, monkeypatch):
    hub.token = SECRET
    monkeypatch.setenv("HF_TOKEN", SECRET)
    fp8q.quantize(MODEL, "out")
    assert not any(SECRET.encode() in data for data in contents(tmp_path / "out").values())


@pytest.mark.parametrize("name", ["../../escaped.json", "/escaped.json", "a\\..\\..\\escaped.json"])
def test_a_listed_name_may_not_leave_the_folder(hub, model, name):
    hub.publish(model, extra={name: b"{}"})
    with pytest.raises(fp8q.CheckpointError, match="leaves the folder"):
        fp8q.quantize(MODEL)
    assert not hub.sent


def test_the_snapshot_is_never_overwritten(hub, model, tmp_path):
    hub.publish(fp8q.quantize(model).output)
    assert fp8q.verify(MODEL, checksums_only=True).ok
    before = contents(snapshot(hub, tmp_path))
    with pytest.raises(fp8q.OutputError, match="is the source"):
        fp8q.dequantize(MODEL, snapshot(hub, tmp_path), overwrite=True)
    assert contents(snapshot(hub, tmp_path)) == before


def nearly_fill_the_cache(monkeypatch):
    real = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda p: real(p)._replace(free=999) if "models--" in str(p) else real(p))


def test_a_full_cache_is_refused_before_any_download(hub, monkeypatch):
    nearly_fill_the_cache(monkeypatch)
    with pytest.raises(fp8q.OutputError, match=r"Hub cache .* 999 bytes .* HF_HUB_CACHE"):
        fp8q.quantize(MODEL)
    assert not hub.starts


def test_a_new_commit_needs_room_only_for_the_files_that_it_changed(hub, model, monkeypatch):
    fp8q.quantize(MODEL)
    nearly_fill_the_cache(monkeypatch)
    hub.starts.clear()
    hub.publish(model, extra={"README.md": b"x" * 999})
    fp8q.quantize(MODEL, "again")
    assert hub.starts == [("README.md", 0)]
    hub.publish(model, extra={"README.md": b"x" * 1000})
    with pytest.raises(fp8q.OutputError, match="1,000 bytes"):
        fp8q.quantize(MODEL, "refused")


def test_a_cached_file_that_was_cut_short_is_named(hub, tmp_path):
    fp8q.quantize(MODEL)
    os.truncate(snapshot(hub, tmp_path) / SHARDS[1], 5000)
    with pytest.raises(fp8q.CheckpointError, match=f"{SHARDS[1]}: the cached copy has 5,000 bytes"):
        fp8q.quantize(MODEL, "again")


@pytest.mark.hub
def test_a_published_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache")}
    planned = json.loads(run("quantize", name, "--dry-run", "--json", env=environment, cwd=tmp_path).stdout)
    assert not list(tmp_path.rglob("*.safetensors"))
    made = json.loads(run("quantize", name, "--json", env=environment, cwd=tmp_path).stdout)
    assert made["output_bytes"] == planned["output_bytes"]
    checked = run("verify", made["output"], "--json", env=environment | {"HF_HUB_OFFLINE": "1"}, cwd=tmp_path)
    assert checked.returncode == 0 and json.loads(checked.stdout)["sqnr_db"] > 30
