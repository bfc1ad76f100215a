"""The public functions as a guest in another program: their errors, threads, and the process's state."""

import inspect
import pickle
import subprocess
import sys
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fp8q
from fp8q._errors import InternalError
from tests.checkpoint.mock_hub import MODEL, point_at, serving
from tests.models import contents, raw

FUNCTIONS = [name for name in fp8q.__all__ if inspect.isfunction(getattr(fp8q, name))]
WRONG = [object(), b"bytes", [[1]], {"a": None}, np.zeros(2), "a\0b"]


def python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=200)


def keywords(function):
    hints = typing.get_type_hints(function)
    options = typing.get_type_hints(*typing.get_args(hints["options"])) if "options" in hints else {}
    return sorted({*hints, *options} - {"options", "return"})


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("wrong", WRONG, ids=lambda v: type(v).__name__)
def test_a_wrong_type_in_any_argument_is_a_usage_error(name, wrong, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = getattr(fp8q, name)
    parameters = inspect.signature(function).parameters.values()
    required = {p.name: Path("absent") for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD}
    for keyword in keywords(function):
        with pytest.raises(fp8q.UsageError, match=keyword):
            function(**required | {keyword: wrong})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp8q.quantize(), "missing a required argument: 'source'"),
        (lambda: fp8q.inspect("a", "b"), "too many positional arguments"),
        (lambda: fp8q.quantize("a", schema="fp8-row"), "no option 'schema'.* scheme"),
        (lambda: fp8q.quantize("a", overwrite="no"), "overwrite must be True or False, not 'no'"),
        (lambda: fp8q.quantize("a", group_size=True), "group_size must be a whole number"),
        (lambda: fp8q.verify("a", min_sqnr="20"), "min_sqnr must be a number or None, not '20'"),
    ],
)
def test_a_wrong_call_is_explained_and_is_still_a_type_error(call, message):
    with pytest.raises(fp8q.UsageError, match=message) as caught:
        call()
    assert isinstance(caught.value, TypeError) and isinstance(caught.value, ValueError)


def test_equivalent_values_give_the_same_output(source, tmp_path):
    plain = {"group_size": 64, "skip": ["*.o_proj"], "rules": ["*.down_proj=int8-row"]}
    unusual = {"group_size": np.int64(64), "skip": "*.o_proj", "rules": (rule for rule in plain["rules"])}
    unusual |= {"format": None, "overwrite": 1, "max_memory": 1e8, "device": torch.device("cpu")}
    fp8q.quantize(source, tmp_path / "plain", scheme="fp8-group", **plain)
    fp8q.quantize(str(source), tmp_path / "other", scheme="fp8-group", **unusual)
    assert contents(tmp_path / "other") == contents(tmp_path / "plain")
    assert fp8q.verify(tmp_path / "other", min_sqnr=np.float32(20), html=False).ok


def test_a_refusal_by_the_system_is_an_error_that_names_it(source, tmp_path):
    with pytest.raises(fp8q.Error, match="name too long") as caught:
        fp8q.quantize(source, tmp_path / ("x" * 300))
    assert not isinstance(caught.value, InternalError)


@pytest.mark.parametrize(
    ("error", "message"),
    [(MemoryError(), "Out of memory"), (RuntimeError("can't start new thread"), "ulimit"), (KeyError(1), "A bug")],
)
def test_an_unexpected_exception_is_the_cause_of_an_error(source, monkeypatch, error, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("fp8q._commands.inspect.read_checkpoint", fail)
    with pytest.raises(fp8q.Error, match=message) as caught:
        fp8q.inspect(source)
    assert caught.value.__cause__ is error
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_can_be_sent_to_a_process_pool(name):
    assert pickle.loads(pickle.dumps(getattr(fp8q, name))) is getattr(fp8q, name)


def test_load_ignores_the_default_device(source):
    output = fp8q.quantize(source).output
    with torch.device("meta"):
        loaded = fp8q.load(output)
        assert torch.empty(1).is_meta
    assert {name: raw(t) for name, t in loaded.items()} == {name: raw(t) for name, t in fp8q.load(output).items()}


def test_evaluate_ignores_the_default_device(language_model, text, tmp_path):
    output = fp8q.quantize(language_model, tmp_path / "out").output
    expected = fp8q.evaluate(output, text=text).kl
    torch.set_default_device("meta")
    try:
        assert fp8q.evaluate(output, text=text).kl == expected
        assert torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)


def test_calls_from_several_threads_give_the_bytes_of_a_lone_call(source, tmp_path):
    def job(name):
        output = fp8q.quantize(source, tmp_path / str(name), progress=True).output
        assert fp8q.verify(output).ok
        return contents(output)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, range(8))) == [job("alone")] * 8


@pytest.fixture
def hub_id(source, tmp_path, monkeypatch):
    with serving() as hub:
        hub.publish(source)
        point_at(hub, tmp_path / "home", monkeypatch)
        yield MODEL


AFTER_THE_MAIN_THREAD = """
import sys, threading, fp8q

def job():
    threading.main_thread().join()
    print(fp8q.verify(fp8q.quantize(*sys.argv[1:]).output).ok)

threading.Thread(target=job).start()
"""


def test_a_thread_may_outlive_the_main_thread(hub_id, tmp_path):
    done = python(AFTER_THE_MAIN_THREAD, hub_id, tmp_path / "out")
    assert (done.stdout, done.stderr) == ("True\n", "")


UNCHANGED_STATE = """
import logging, multiprocessing, os, signal, sys, tqdm, fp8q
from huggingface_hub import file_download, utils

def state():
    logs = [logging.getLogger(name) for name in (None, "fp8q", "huggingface_hub")]
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(log.level, list(log.handlers), list(log.filters), log.propagate) for log in logs],
        "streams": (sys.stdout, sys.stderr),
        "tqdm": (vars(tqdm.tqdm).get("_lock"), tqdm.tqdm.monitor),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "hub bars": utils.are_progress_bars_disabled(),
    }

before = state()
fp8q.verify(fp8q.quantize(*sys.argv[1:], progress=True).output, progress=True)
print([name for name, value in state().items() if value != before[name]])
"""


def test_a_run_leaves_the_process_as_it_found_it(hub_id, tmp_path):
    assert python(UNCHANGED_STATE, hub_id, tmp_path / "out").stdout == "[]\n"
