import pytest


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """A two-layer Llama with a tokenizer, which tests must leave as it is."""
    from tests.quality.language_models import build, publish

    return publish(tmp_path_factory.mktemp("language") / "model", build())


@pytest.fixture
def text(tmp_path):
    from tests.quality.language_models import write_text

    write_text(tmp_path / "text.txt", 150)
    return tmp_path / "text.txt"
