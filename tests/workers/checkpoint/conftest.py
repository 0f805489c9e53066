from pathlib import Path

import pytest

from tests.workers.checkpoint.gguf import files


@pytest.fixture(scope="session")
def contents(tiny_model):
    """The tiny model's metadata and tensors. Tests must change only copies."""
    return files.contents_of(Path(tiny_model))


@pytest.fixture(scope="session")
def tiny_gguf(contents, tmp_path_factory):
    return files.write(tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf", *contents)
