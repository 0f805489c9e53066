import copy
import dataclasses
import logging
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tandem.workers.processors import faults
from tandem.workers.processors.base import LogitsProcessor, Tokens
from tandem.workers.processors.chain import process
from tandem.workers.processors.history import History, View
from tests.workers.processors.rows import chain_of, named, processed, random_logits

RUNS = st.lists(st.sampled_from([70, 70, 70, 71, 72]), max_size=5) | st.just([70] * 70)
READERS = {
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.4,
    "processors": [named("dry", base=1.1), named("dry", window=9), named("no_repeat_ngram", size=6)],
}


def test_a_plugin_gets_the_same_tokens_as_if_they_were_copied():
    ids, plain = [1, 2, 3, 4], Tokens((1, 2), (3, 9))

    def lazy():
        return Tokens.of(View(History((1, 2), ids), 3, (9,)))

    early = lazy()
    ids.append(5)
    assert type(early.output) is tuple and early == plain
    assert (hash(lazy()), repr(lazy())) == (hash(plain), repr(plain))
    assert pickle.loads(pickle.dumps(lazy())) == copy.deepcopy(lazy()) == plain
    assert dataclasses.replace(lazy(), prompt=()) == Tokens((), (3, 9))


@given(RUNS, st.lists(st.tuples(RUNS, RUNS, st.integers(0, 3)), max_size=6))
@settings(max_examples=60)
def test_state_kept_token_by_token_equals_reading_the_whole_history(prompt, moves):
    prompt, chain = (5, *prompt), chain_of(**READERS)
    history = History(prompt, list(prompt))
    earlier = View(history, len(prompt))
    for accepted, draft, back in moves:
        history.ids += accepted
        for ahead in (0, 1, 2, len(draft), 1):
            view = View(history, max(len(prompt), len(history.ids) - back), tuple(draft[:ahead]))
            output, logits = view.since(len(prompt)), random_logits()
            assert not process([chain], [Tokens.of(view)], logits)
            assert torch.equal(logits[0], processed(chain, output, prompt))
            assert view.output() == tuple(output)
            assert view.extends(earlier) == (view.output()[: earlier.produced] == earlier.output())
            earlier = view


class Brittle(LogitsProcessor):
    """Works one row at a time, and in no other way."""

    class Params(BaseModel):
        pure: bool

    def __call__(self, tokens, logits):
        return logits

    pure = property(lambda self: self.params.pure)

    @classmethod
    def batch(cls, instances, tokens, logits):
        raise RuntimeError("no\nbatch")

    def fork(self):
        raise RuntimeError("no\nfork")


@pytest.mark.parametrize("where", ["on a batch", "in fork", "in jump-forward"])
def test_an_exception_that_costs_only_speed_is_logged_once(where, caplog, monkeypatch):
    monkeypatch.setattr(faults, "_logged", set())
    chain = chain_of(plugins={"brittle": Brittle}, processors=[named("brittle", pure=where != "in fork")], regex=".*")
    monkeypatch.setattr(chain.entries[-1].processor, "forced", lambda _: 1 / 0)
    act = {"on a batch": lambda: processed(chain), "in fork": chain.fork, "in jump-forward": lambda: chain.forced(None)}
    with caplog.at_level(logging.WARNING):
        act[where](), act[where]()
    [message] = caplog.messages
    assert where in message.splitlines()[0]
