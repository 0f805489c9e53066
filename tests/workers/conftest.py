import pytest


def four_ways(model, draft):
    from tests.workers.harness import make_engine

    return {
        "off": make_engine(model),
        "draft": make_engine(model, draft),
        "ngram": make_engine(model, "ngram"),
        "self": make_engine(model, model, exact_draft=True),
    }


@pytest.fixture(scope="session")
def engines(tiny_model, tiny_draft):
    """The tiny model without speculation, with a draft, with n-grams, and as its own draft."""
    return four_ways(tiny_model, tiny_draft)


@pytest.fixture(scope="session")
def smol_engines():
    """The same for SmolLM2-135M, whose draft is its own rounded copy."""
    from tests.workers.harness import SMOL

    return four_ways(SMOL, SMOL)
