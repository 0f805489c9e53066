"""A plugin's index out of range never reaches the device, where it would end the worker."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tandem.workers.errors import ProcessorError
from tandem.workers.processors.chain import launch
from tandem.workers.processors.device.index_guard import IndexGuard
from tests.workers.processors.rows import chain_of, random_logits
from tests.workers.processors.test_chain import START, plugin

SIZE = 4
USES = {
    "read": lambda row, index: row[index],
    "read by a list": lambda row, index: row[index.tolist()],
    "write": lambda row, index: row.__setitem__(index, 0.0),
    "write a column": lambda row, index: row.repeat(9, 1).__setitem__((slice(None), index), 0.0),
    "after a mask": lambda row, index: row.repeat(9, 9, 1)[torch.eye(9) > 0, index[1:]],
    "gather": lambda row, index: row.repeat(9, 1).gather(-1, index[None]),
    "gather by keyword": lambda row, index: torch.gather(input=row, index=index, dim=0),
    "scatter": lambda row, index: row.scatter(0, index, 0.0),
    "scatter_add_": lambda row, index: row.scatter_add_(0, index, torch.ones(2)),
    "index_select": lambda row, index: row.index_select(0, index),
    "index_fill_": lambda row, index: row.index_fill_(0, index, 0.0),
    "index_add": lambda row, index: row.index_add(0, index, torch.ones(2)),
    "index_copy_": lambda row, index: row.index_copy_(0, index, torch.ones(2)),
    "take": lambda row, index: row.view(2, 2).take(index),
    "put_": lambda row, index: row.put_(index, torch.ones(2)),
    "embedding": lambda row, index: torch.nn.functional.embedding(index, row[:, None]),
}


class Device(TorchDispatchMode):
    """Notes an operation that fails beneath the guard."""

    lost = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.lost = True
            raise


def fails(use, value):
    try:
        use(torch.zeros(SIZE), torch.tensor([0, value]))
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("name", USES)
def test_the_guard_refuses_exactly_the_indices_that_torch_does(name):
    values = [-SIZE - 1, -SIZE, -1, 0, SIZE - 1, SIZE]
    expected = [fails(USES[name], value) for value in values]
    with Device() as device, IndexGuard():
        assert [fails(USES[name], value) for value in values] == expected
    assert any(expected) and not device.lost


def test_an_index_that_was_in_range_is_checked_again_once_it_has_changed():
    row, index = torch.zeros(SIZE), torch.tensor([0, 1])
    with Device() as device, IndexGuard():
        row[index] = 1
        index[1:] += SIZE
        with pytest.raises(IndexError, match="index 5 is out of range for size 4"):
            row[index] = 1
    assert not device.lost


def test_on_a_gpu_it_ends_its_own_request_and_names_the_plugin():
    chain = chain_of(**plugin(lambda self, row: row.index_fill(0, torch.tensor([10**6]), 0.0)))
    logits = random_logits(2)
    with Device() as device:
        errors = launch([chain, chain_of(logit_bias={3: 1})], [START] * 2, logits, on_gpu=True).read()
    assert list(errors) == [0] and isinstance(errors[0], ProcessorError) and not device.lost
    assert "'mine' raised IndexError" in str(errors[0]) and logits[1, 3] == random_logits(2)[1, 3] + 1
