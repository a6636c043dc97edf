import json
import signal

import pytest
from folder_kit import write_inputs
from hypothesis import HealthCheck, settings
from inside_kit import read_in_batches_of

from stream.tokenizer.model_files import find_model_files

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every command that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def cache_apart_from_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMPACK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STREAMPACK_CACHE", str(folder))
    return folder


@pytest.fixture
def file(tmp_path):
    def write(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    return write


@pytest.fixture
def saved(tmp_path):
    """Saves the built-in byte tokenizer with some parts replaced."""

    def save(config=None, **parts):
        definition = json.dumps(json.loads(find_model_files("bytes").definition) | parts)
        (tmp_path / "tokenizer.json").write_text(definition)
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config or {}))
        return tmp_path, definition

    return save


@pytest.fixture
def folder_inputs(tmp_path, monkeypatch):
    """A working directory that holds the folder `in`, which is read four records at a time."""
    monkeypatch.chdir(tmp_path)
    read_in_batches_of(4, monkeypatch)
    write_inputs()
