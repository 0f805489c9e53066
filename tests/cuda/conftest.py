import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quiet_interpreter():
    """The interpreter computes masked lanes with numpy, which warns of what a GPU passes over."""
    with np.errstate(all="ignore"):
        yield
