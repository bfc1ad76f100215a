"""`--ray`, on a real Ray cluster of two nodes that never leaves loopback."""

import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

import fp8q
from fp8q._cluster.scheduling import Node, Task, divide
from fp8q._commands import production
from tests.checkpoint.mock_hub import MODEL, point_at, serving
from tests.models import contents, llama, run, save

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")

SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]

# Run by every worker. While the file `gate` exists, a task says who it is and stops short of finishing a shard.
HOOK = """
import os, pathlib, time

def install():
    from fp8q._writing.writer import Writer

    seal, gate = Writer._seal, pathlib.Path(os.environ["RAY_TMPDIR"], "gate")

    def gated(self, name, *rest):
        if name.endswith("3-of-00003.safetensors") and gate.exists():
            gate.with_name(f"waiting.{os.getpid()}").touch()
            while gate.exists():
                time.sleep(0.02)
        seal(self, name, *rest)

    Writer._seal = gated
"""


@pytest.fixture(scope="module")
def home():
    """A folder with a path short enough for Ray's sockets, which marks every process that these tests start."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # with it, Ray asks no cloud's metadata service
        Path(folder, "fp8q_test_hook.py").write_text(HOOK)
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        for name, value in {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, and no looking for an outside address
            "RAY_memory_monitor_refresh_ms": "0",
            "CUDA_VISIBLE_DEVICES": "99",  # one for Ray to assign, which does not exist
        }.items():
            patch.setenv(name, value)
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        patch.setattr("ray._private.node.Node.start_api_server", lambda self, **options: None)
        yield Path(folder)
        for pid in processes(f"RAY_TMPDIR={folder}"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def cluster(home):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        add_node(cluster, include_dashboard=False)
        add_node(cluster)
        yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture(scope="module")
def session(cluster):
    """The caller's own session, which fp8q.quantize joins."""
    hook = {"worker_process_setup_hook": "fp8q_test_hook.install"}
    ray.init(cluster.address, runtime_env=hook, logging_level=logging.ERROR, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save(tmp_path / "model", llama(), shards=3)
    (folder / "tokenizer.json").write_text("{}")
    return folder


def add_node(cluster, num_gpus=0, **options):
    return cluster.add_node(num_cpus=1, num_gpus=num_gpus, object_store_memory=80 * 2**20, **options)


def processes(variable):
    """Those that were started with this in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (variable.encode() in path.read_bytes().split(b"\0"))
    return found


def alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@contextmanager
def gate(home):
    """Holds up the last shard's task. Yields a function that waits for it, and returns its worker's process id."""
    (home / "gate").touch()
    try:
        yield lambda: int(eventually(lambda: next(home.glob("waiting.*"), None)).suffix[1:])
    finally:
        for path in (home / "gate", *home.glob("waiting.*")):
            path.unlink()


def assert_as_local(output, source, **options):
    fp8q.quantize(source, "local", device="cpu", **options)
    assert contents(output) == contents("local")


@pytest.mark.parametrize("options", [{}, {"scheme": "nvfp4", "max_memory": "1MB"}], ids=["rows", "shared amax"])
def test_bytes_and_manifest_equal_a_local_run(session, model, options):
    result = fp8q.quantize(model, "out", ray="auto", **options)
    assert_as_local("out", model, **options)
    assert result.devices == fp8q.quantize(model, "other", device="cpu", **options).devices
    assert ray.is_initialized()
    assert not list(Path().glob(".*"))


def test_a_killed_worker_costs_only_its_task_and_the_bar_is_live(session, home, model, monkeypatch):
    steps, totals = [], []

    @contextmanager
    def bar(label, total, shown, unit):
        totals.append(total)
        yield steps.append

    monkeypatch.setattr(production, "progress_bar", bar)
    with ThreadPoolExecutor() as pool, gate(home) as waiting:
        running = pool.submit(fp8q.quantize, model, "out", ray="auto")
        worker = waiting()
        finished = sum((model / name).stat().st_size for name in SHARDS[:2])  # more than their tensors
        eventually(lambda: sum(steps) > finished)
        os.kill(worker, signal.SIGKILL)
    assert 0 < running.result().resumed_bytes < (model / SHARDS[2]).stat().st_size
    assert [sum(steps)] == totals and min(steps) > 0
    assert_as_local("out", model)


def test_ctrl_c_cancels_the_tasks_and_a_local_run_resumes(session, home, model, monkeypatch):
    monkeypatch.delattr(ray, "cancel")  # now and then it aborts the process that calls it

    def interrupt():
        worker = waiting()
        os.kill(os.getpid(), signal.SIGINT)
        return worker, time.monotonic()

    with ThreadPoolExecutor() as pool, gate(home) as waiting:
        interrupting = pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            fp8q.quantize(model, "out", ray="auto")
        worker, interrupted = interrupting.result()
        assert time.monotonic() - interrupted < 2
        eventually(lambda: not alive(worker) and ray.available_resources().get("CPU") == 2, 10)
    assert not Path("out").exists()
    assert fp8q.quantize(model, "out").resumed_bytes
    assert_as_local("out", model)


def test_nan_comes_through_as_itself(session, model):
    tensors = llama()
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = float("nan")
    with pytest.raises(fp8q.CheckpointError, match=r"^model.layers.1.mlp.up_proj.weight holds NaN"):
        fp8q.quantize(save(model, tensors, shards=3), "out", ray="auto")
    assert os.listdir() == ["model"]


def test_a_source_that_only_the_driver_sees_is_refused(session, model):
    with pytest.raises(fp8q.DeviceError, match=r"Ray worker .* cannot see the source.*shared file system"):
        fp8q.quantize("/proc/self/cwd/model", "out", ray="auto")
    assert os.listdir() == ["model"]


def test_an_output_that_only_the_driver_sees_is_refused(session, model, monkeypatch):
    staging = production.Staging
    monkeypatch.setattr(production, "Staging", lambda output, *rest: staging(Path("/proc/self/cwd/out"), *rest))
    with pytest.raises(fp8q.DeviceError, match=r"Ray worker .* cannot see the output"):
        fp8q.quantize(model, "out", ray="auto")
    assert os.listdir() == ["model"]


def test_cuda_needs_a_gpu_in_the_cluster(session, model):
    with pytest.raises(fp8q.DeviceError, match="no node of the Ray cluster has a GPU"):
        fp8q.quantize(model, "out", ray="auto", device="cuda")


def test_a_hub_source(session, model, tmp_path, monkeypatch):
    with serving() as hub:
        hub.publish(model)
        point_at(hub, tmp_path / "hub", monkeypatch)
        fp8q.quantize(MODEL, "out", ray="auto")
    assert sorted(name for name, _ in hub.starts if name in SHARDS) == SHARDS
    assert_as_local("out", MODEL)  # offline, from the cache that the workers filled


def test_a_node_with_a_gpu_gets_its_share(cluster, session, model):
    with ExitStack() as stack:
        stack.callback(cluster.remove_node, add_node(cluster, num_gpus=1))
        fp8q.quantize(model, "out", ray="auto")  # whose task finds that the GPU does not start
        with pytest.raises(fp8q.DeviceError, match="Use --device cpu") as refusal:
            fp8q.quantize(model, "other", ray="auto", device="cuda")
    assert "Ray cluster" not in str(refusal.value)
    assert_as_local("out", model)


def test_the_command_line_and_nodes_with_another_fp8q(cluster, model, tmp_path, monkeypatch):
    result = run("quantize", model, "-o", "out", "--ray", cluster.address, "--json", "--quiet")
    assert result.stderr.splitlines() == [f"fp8q: {notice}" for notice in json.loads(result.stdout)["notices"]]
    assert_as_local("out", model)
    (other := tmp_path / "site/fp8q.py").parent.mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(other.parent), prepend=os.pathsep)
        node = add_node(cluster)
    try:
        for text, said in (("__version__ = '0.0.1'", "has fp8q 0.0.1"), ("raise ImportError", "cannot import fp8q")):
            other.write_text(text)
            result = run("quantize", model, "-o", "refused", "--ray", cluster.address, "--quiet")
            assert result.returncode == 2 and said in result.stderr
    finally:
        cluster.remove_node(node)


def test_local_starts_and_stops_its_own_ray(home, model):
    environment = os.environ | {"FP8Q_TEST": home.name, "CUDA_VISIBLE_DEVICES": ""}
    result = run("quantize", model, "-o", "out", "--ray", "local", "--json", env=environment)
    assert json.loads(result.stdout)["output"] == "out"
    eventually(lambda: not processes(f"FP8Q_TEST={home.name}"), 10)
    logs = {path.name for path in home.glob("ray/session_*/logs/*")}
    assert "gcs_server.out" in logs and "dashboard.out" not in logs  # the process that would ask a cloud's metadata
    assert_as_local("out", model)


@pytest.mark.parametrize(
    ("address", "private", "said"),
    [
        ("local", "node.Node.start_api_server", "off the network"),
        ("local", "node.Node", "off the network"),
        ("local", "ray_constants.ENABLE_RAY_CLUSTER", "off the network"),
        ("local", "ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR", "off the network"),
        ("auto", "services.get_ray_address_from_environment", "Pass --ray HOST:PORT"),
    ],
)
def test_ray_is_not_started_without_a_private_name_that_it_takes(model, monkeypatch, address, private, said):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *address, **options: pytest.fail("Ray was started"))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.delattr(f"ray._private.{private}")
    environment = dict(os.environ)
    with pytest.raises(fp8q.DeviceError, match=said):
        fp8q.quantize(model, "out", ray=address)
    assert os.environ == environment and os.listdir() == ["model"]


def test_a_sigterm_that_ray_takes_while_starting_reaches_the_callers_handler(model, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *address, **options: sys.exit(signal.SIGTERM))  # as its handler does
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fp8q.quantize(model, "out", ray="local")
    finally:
        signal.signal(signal.SIGTERM, before)


def test_sessions_on_two_threads_take_turns_and_undo_what_ray_changed(monkeypatch):
    from fp8q._cluster.session import session

    events, log = [], logging.getLogger("ray")

    def init(address, **options):
        events.append("init")
        os.environ["PYTHONBREAKPOINT"] = "ray.util.rpdb.set_trace"
        log.setLevel(options["logging_level"])

    def use(_):
        with session("local"):
            time.sleep(0.05)
            events.append("run")

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: events.append("shutdown"))
    monkeypatch.setattr(ray, "is_initialized", lambda: events.count("init") > events.count("shutdown"))
    before = dict(os.environ), log.level
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(use, range(2)))
    assert events == ["init", "run", "shutdown"] * 2
    assert (dict(os.environ), log.level) == before


def test_an_address_that_leads_nowhere_fails_quickly(home, model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = "{}:{}".format(*unused.getsockname())
        for address, said in ((nowhere, "no cluster answers"), ("auto", "no cluster answers"), ("head", "HOST:PORT")):
            started = time.monotonic()
            result = run("quantize", model, "--ray", address, "--quiet", env=os.environ | {"RAY_ADDRESS": nowhere})
            assert result.returncode == 2 and said in result.stderr.splitlines()[-1]
            assert time.monotonic() - started < 20


def test_a_port_that_is_not_rays_is_refused():
    from fp8q._cluster.session import _reachable

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        asking = pool.submit(_reachable, "{}:{}".format(*server.getsockname()))
        with server.accept()[0] as connection, pytest.raises(fp8q.DeviceError, match="dashboard"):
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            asking.result()


def test_the_missing_extra_is_named(model):
    script = "import sys; sys.modules['ray'] = None; from fp8q._cli.main import run; run()"
    result = subprocess.run([sys.executable, "-c", script, "quantize", model, "--ray", "auto"], capture_output=True)
    assert result.returncode == 2 and b"fp8q[ray]" in result.stderr


MIXED = [Node("1", "plain", 8, 0), Node("2", "accelerated", 4, 2)]


@pytest.mark.parametrize(
    ("device", "searching", "expected"),
    [
        ("auto", False, [Task("ae", 2, 1), Task("bf", 2, 1), Task(["c"], 4), Task(["d"], 4)]),
        ("auto", True, [Task("ace", 2, 1), Task("bdf", 2, 1)]),
        ("cuda", False, [Task("ace", 2, 1), Task("bdf", 2, 1)]),
        ("cpu", False, [Task([name], 4) for name in "abcdef"]),
    ],
)
def test_the_tasks_of_a_mixed_cluster(device, searching, expected):
    assert divide("abcdef", MIXED, device, searching) == expected


def test_few_shards_get_more_cpus_each():
    assert divide("ab", [Node("1", "large", 24, 0)], "auto", False) == [Task(["a"], 12), Task(["b"], 12)]
