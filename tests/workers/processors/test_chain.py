import sys
import threading

import pytest
import torch
from pydantic import BaseModel

from tandem.workers.errors import InvalidRequest, ProcessorError
from tandem.workers.processors.base import LogitsProcessor, Tokens
from tandem.workers.processors.builtin.penalties import FrequencyPenalty
from tandem.workers.processors.chain import process
from tests.workers.processors.rows import END, allowed, chain_of, ids_of, named, processed, random_logits

START = Tokens((5,), ())


def refuse():
    raise InvalidRequest("no such word")


FAULTS = {
    "raises": (lambda row: 1 / 0, ProcessorError, "ZeroDivisionError"),
    "exits": (lambda row: sys.exit("a\nb"), ProcessorError, "SystemExit: a b"),
    "refuses": (lambda row: refuse(), InvalidRequest, "no such word"),
    "none": (lambda row: None, ProcessorError, "NoneType"),
    "numpy": (lambda row: row.numpy(), ProcessorError, "ndarray"),
    "short": (lambda row: row[:1], ProcessorError, "shape [1]"),
    "resized": (lambda row: row.resize_(3), ProcessorError, "shape [3]"),
    "integers": (lambda row: row.long(), ProcessorError, "int64"),
    "no data": (lambda row: row.to("meta"), ProcessorError, "meta"),
    "nan": (lambda row: row.index_fill(0, torch.tensor(3), torch.nan), ProcessorError, "NaN"),
    "empty": (lambda row: row.fill_(-torch.inf), InvalidRequest, "no token"),
}


class Counting(LogitsProcessor):
    class Params(BaseModel):
        fault: str = ""

    calls = 0

    def __call__(self, tokens, logits):
        self.calls += 1
        logits += self.calls
        return FAULTS[self.params.fault][0](logits) if self.params.fault else logits

    @classmethod
    def batch(cls, instances, tokens, logits):
        return torch.stack([each(seen, row) for each, seen, row in zip(instances, tokens, logits, strict=True)])


class Batched(LogitsProcessor):
    Params = Counting.Params
    pure = True

    def __call__(self, tokens, logits):
        return FAULTS[self.params.fault][0](logits) if self.params.fault else logits + 1

    @classmethod
    def batch(cls, instances, tokens, logits):
        instances[0].batch_size = len(instances)
        logits += 1
        for row, each in enumerate(instances):
            if each.params.fault:
                raise ValueError(row)
        return logits


def plugin(function, **members):
    members = {"Params": Counting.Params, "__call__": lambda self, tokens, logits: function(self, logits), **members}
    return {"plugins": {"mine": type("Mine", (LogitsProcessor,), members)}, "processors": [named("mine")]}


def using(cls, fault="", **fields):
    return chain_of(plugins={"mine": cls}, processors=[named("mine", fault=fault)], **fields)


@pytest.mark.parametrize("cls", [Counting, Batched])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_plugin_is_named_and_the_other_rows_are_processed_exactly_once(cls, fault):
    logits = random_logits(3)
    errors = process([using(cls), using(cls, fault), using(cls)], [START] * 3, logits)
    _, kind, words = FAULTS[fault]
    assert list(errors) == [1] and type(errors[1]) is kind
    assert "'mine'" in str(errors[1]) and words in str(errors[1])
    assert torch.equal(logits[[0, 2]], random_logits(3)[[0, 2]] + 1)


def test_the_batch_method_gets_all_rows_of_its_class_at_once():
    chains = [using(Batched), chain_of(), using(Batched, frequency_penalty=1)]
    assert not process(chains, [START] * 3, random_logits(3))
    assert chains[0].entries[0].processor.batch_size == 2


def test_a_built_in_that_raises_on_one_row_does_not_affect_the_others():
    logits = random_logits(2)
    histories = [Tokens((5,), (7,)), Tokens((5,), ("not an id",))]
    errors = process([chain_of(frequency_penalty=1)] * 2, histories, logits)
    assert list(errors) == [1] and "frequency_penalty" in str(errors[1])
    assert logits[0, 7] == random_logits(2)[0, 7] - 1


@pytest.mark.parametrize("fault", FAULTS)
def test_on_a_fork_a_failing_plugin_is_dropped_and_the_row_has_no_error(fault):
    chain = using(Counting, fault, logit_bias={3: 2})
    fork = chain.fork()
    for _ in range(2):
        assert torch.equal(processed(fork), processed(chain_of(logit_bias={3: 2})))
    assert (fork.failures, chain.failures, len(chain.entries)) == (1, 0, 2)


@pytest.mark.parametrize("fork", [lambda self: sys.exit(), lambda self: None, lambda self: self])
def test_a_fork_that_fails_is_left_out_and_counted(fork):
    forked = chain_of(**plugin(lambda self, row: row, fork=fork)).fork()
    assert not forked and forked.failures == 1


def test_a_fork_has_its_own_state_and_shares_the_tokenizer_and_the_pure_processors():
    chain = using(Counting, frequency_penalty=1)
    fork = chain.fork()
    processed(fork)
    (penalty, ours), (shared, theirs) = ([entry.processor for entry in each.entries] for each in (chain, fork))
    assert (ours.calls, theirs.calls) == (0, 1)
    assert shared is penalty and theirs.tokenizer is ours.tokenizer


def test_state_that_cannot_be_copied_fails_only_the_fork():
    chain = using(Counting)
    chain.entries[0].processor.lock = threading.Lock()
    assert chain.fork().failures == 1


def test_a_plugin_that_keeps_its_row_cannot_change_the_batch():
    kept = []
    logits = random_logits(2)
    process([chain_of(**plugin(lambda self, row: kept.append(row) or row)), chain_of()], [START] * 2, logits)
    kept[0].untyped_storage().fill_(0)
    assert torch.equal(logits, random_logits(2))


def test_infinity_makes_a_token_certain_yet_a_mask_still_bans_it():
    forcing = plugin(lambda self, row: row.index_fill(0, torch.tensor([3, 4]), torch.inf))
    assert (processed(chain_of(**forcing)) / 100).softmax(0)[3:5].tolist() == [0.5, 0.5]
    assert allowed(chain_of(**forcing, allowed_token_ids=[8])) == {8}


@pytest.mark.parametrize(
    ("mask", "left"),
    [(named("allowed_token_ids", token_ids=[8]), {8}), (named("allowed_texts", texts=[" fox"]), set(ids_of(" fox")))],
)
def test_no_plugin_undoes_a_mask_that_is_listed_before_it(mask, left):
    erasing = plugin(lambda self, row: torch.zeros_like(row))
    assert allowed(chain_of(plugins=erasing["plugins"], processors=[mask, named("mine")])) == left


def test_processors_run_after_the_penalties_and_in_the_order_listed():
    doubling = plugin(lambda self, row: 2 * row)["plugins"]
    bias = named("logit_bias", bias={END: 1})
    for listed, expected in (([bias, named("mine")], -8), ([named("mine"), bias], -9), ([bias, bias], -3)):
        chain = chain_of(plugins=doubling, processors=listed, presence_penalty=5)
        assert processed(chain, [END], logits=torch.zeros(2))[END] == expected


def test_a_replay_runs_as_far_as_the_last_stateful_plugin():
    seen = []
    chain = chain_of(**plugin(lambda self, row: seen.append(row[7].item()) or row), frequency_penalty=1, regex="a")
    row = torch.zeros(8)
    assert chain.needs_replay and chain.replay(Tokens((5,), (7,)), row) is None  # the regex would have failed
    assert seen == [-1] and not row.any()


def test_a_chain_knows_whether_it_is_pure_and_whether_it_needs_a_replay():
    chains = [chain_of(), chain_of(frequency_penalty=1), chain_of(regex="a"), using(Counting), using(Batched)]
    assert [bool(chain) for chain in chains] == [False, True, True, True, True]
    assert [chain.pure for chain in chains] == [True, True, False, False, True]
    assert [chain.needs_replay for chain in chains] == [False, False, False, True, False]


def test_an_inherited_batch_method_does_not_bypass_an_overridden_call():
    class Silenced(FrequencyPenalty):
        def __call__(self, tokens, logits):
            return logits

    chain = chain_of(plugins={"mine": Silenced}, processors=[named("mine", penalty=1)])
    assert torch.equal(processed(chain, [7]), random_logits()[0])
