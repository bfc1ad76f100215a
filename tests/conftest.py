import os
import signal

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` would have the Ctrl-C tests ignore it
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup likewise


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture
def source(tmp_path):
    """A two-layer Llama in two shards."""
    from tests.models import llama, save

    return save(tmp_path / "model", llama(), shards=2)


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """A two-layer Llama with a tokenizer, which tests must leave as it is."""
    from tests.language_models import build, publish

    return publish(tmp_path_factory.mktemp("language") / "model", build())


@pytest.fixture
def text(tmp_path):
    from tests.language_models import write_text

    write_text(tmp_path / "text.txt", 150)
    return tmp_path / "text.txt"
