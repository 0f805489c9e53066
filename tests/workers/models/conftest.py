from functools import cache

import pytest

from tandem.workers.models.cpu.jit import program
from tests.workers.models import zoo


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def folder(name):
        return zoo.write_model(tmp_path_factory.mktemp("zoo"), *(zoo.FUSED | zoo.OTHERS)[name])

    return folder


@pytest.fixture
def shared_work(monkeypatch):
    """Even the smallest work is shared among the threads."""
    monkeypatch.setattr(program, "SHARED_WORK", 0)
