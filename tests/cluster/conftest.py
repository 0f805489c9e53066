import pytest

from tests.cluster import free_engine
from tests.cluster.servers import Server


@pytest.fixture(scope="session")
def server(tiny_model, tiny_draft):
    """Tandem's own engine on the tiny pair. Tests share it, so they must leave it as they found it."""
    with Server("--model", tiny_model, "--draft", tiny_draft, "--threads", 1, "--kv-cache-tokens", 32768) as running:
        yield running


@pytest.fixture(scope="session")
def free_server(tiny_model):
    """An engine that costs nothing, with room for 8 running requests and 8 waiting ones."""
    with Server("--model", tiny_model, "--engine", free_engine.NAME, "--max-sequences", 8, "--max-queue", 8) as running:
        yield running
