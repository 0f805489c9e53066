"""Whole answers of the real engine against their exact distribution, worked out here without it."""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
from pydantic import BaseModel
from scipy.stats import chisquare

from tandem import LogitsProcessor
from tandem.workers.processors.chain import Chain
from tandem.workers.speculation.proposers.draft_model import DraftModelProposer
from tandem.workers.speculation.scheduled import Scheduled
from tests.workers.harness import like_a_gpu, run, table_engine

END, A, B, C, SPACE = range(5)
TEXTS = ["", "a", "b", "c", " "]
PROMPT = (A, B, C, A, B, B, A, C, SPACE, A, B)
LENGTH = 4
SAMPLES = 1024
THRESHOLD = 1e-5  # of the p-value; the samples are seeded, but follow this machine's rounding

_random = np.random.default_rng(5)
TARGET = _random.normal(0, 1.0, (5, 5, 5)) + np.array([-1.5, 0.4, 0.4, 0, -0.8])
DRAFTS = {"good": TARGET + _random.normal(0, 0.5, TARGET.shape), "hostile": -1.5 * TARGET, "ngram": "ngram"}


class Momentum(LogitsProcessor):
    """Adds half of the row that it returned last: its state is made of the logits that it saw."""

    class Params(BaseModel):
        pass

    last = 0.0

    def __call__(self, tokens, logits):
        self.last = logits + 0.5 * self.last
        return self.last.clone()


def named(name, params="{}"):
    return {"processors": [{"name": name, "params_json": params}]}


CASES = {
    "plain": {},
    "temperature": {"temperature": 0.6},
    "top_k": {"top_k": 2},
    "top_p": {"top_p": 0.7},
    "min_p": {"min_p": 0.3},
    "repetition": {"repetition_penalty": 2.5},
    "frequency": {"frequency_penalty": 1.5},
    "presence": {"presence_penalty": 2.0},
    "bias": {"logit_bias": {END: 1.0, A: -1.5}},
    "bad_words": {"bad_words": ["c", "ba"]},
    "allowed": {"allowed_token_ids": [END, A, C]},
    "min_tokens": {"min_tokens": 3, "logit_bias": {END: 3.0}},
    "stops": {"stop": ["ab"], "stop_token_ids": [SPACE]},
    "no_repeat_ngram": named("no_repeat_ngram", '{"size": 3}'),
    "dry": named("dry", '{"multiplier": 1.5, "base": 1.75, "allowed_length": 1, "sequence_breakers": []}'),
    "regex": {"regex": "(a|bc|cb)+"},
    "plugin": named("momentum"),
    "soft_mix": {"temperature": 1.3, "top_p": 0.9, "repetition_penalty": 1.4, "frequency_penalty": 0.7}
    | {"logit_bias": {C: 0.8}},
    "hard_mix": {"temperature": 0.8, "top_k": 3, "min_p": 0.05, "presence_penalty": 1.0, "min_tokens": 2}
    | {"bad_words": ["aa"], **named("momentum")},
}


def repeat_length(text, token):
    """The longest tail of `text` that `token` has followed before."""
    lengths = [
        n for n in range(1, len(text)) for at in range(len(text) - n) if text[at : at + n + 1] == (*text[-n:], token)
    ]
    return max(lengths, default=0)


def penalized_logits(fields, output, state):
    text = PROMPT + output
    logits = TARGET[text[-2], text[-1]].copy()
    for token, bias in fields.get("logit_bias", {}).items():
        logits[token] += bias
    for token in set(text):
        logits[token] *= fields.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(output).items():
        logits[token] -= count * fields.get("frequency_penalty", 0) + fields.get("presence_penalty", 0)
    for name in (processor["name"] for processor in fields.get("processors", ())):
        if name == "momentum":
            state = logits + 0.5 * state
            logits = state.copy()
        for token in range(5):
            length = repeat_length(text, token)
            if name == "no_repeat_ngram" and length >= 2:
                logits[token] = -math.inf
            if name == "dry" and length >= 1:
                logits[token] -= 1.5 * 1.75 ** (length - 1)
    return logits, state


def is_banned(fields, output, token):
    written = "".join(TEXTS[t] for t in output)
    if token not in fields.get("allowed_token_ids", range(5)):
        return True
    if token == END:
        return len(output) < fields.get("min_tokens", 0) or not re.fullmatch(fields.get("regex", ".*"), written)
    written += TEXTS[token]
    if "regex" in fields and not any(re.fullmatch(fields["regex"], written + rest) for rest in ("", "b", "c")):
        return True
    return ("".join(TEXTS[t] for t in PROMPT) + written).endswith(tuple(fields.get("bad_words", ())))


def next_distribution(fields, output, state):
    logits, state = penalized_logits(fields, output, state)
    logits[[token for token in range(5) if is_banned(fields, output, token)]] = -math.inf
    weights = np.exp((logits - logits.max()) / fields.get("temperature", 1))
    order = np.argsort(-weights)
    weights[order[fields.get("top_k", 5) :]] = 0
    before = (np.cumsum(weights[order]) - weights[order]) / weights.sum()
    weights[order[before >= fields.get("top_p", 2)]] = 0
    weights[weights < fields.get("min_p", 0)] = 0
    return weights / weights.sum(), state


@cache
def exact(name):
    fields, answers = CASES[name], {}

    def walk(output, chance, state):
        ended = output[-1:] and output[-1] in (END, *fields.get("stop_token_ids", ()))
        if ended or len(output) == LENGTH or "".join(TEXTS[t] for t in output).endswith(tuple(fields.get("stop", ()))):
            answers[output] = chance
            return
        p, state = next_distribution(fields, output, state)
        for token in np.flatnonzero(p):
            walk((*output, int(token)), chance * p[token], state)

    walk((), 1.0, 0.0)
    return answers


def p_value(engine, name, *, seeded=False, samples=SAMPLES, draft_tokens=3):
    base = {"prompt_token_ids": PROMPT, "max_tokens": LENGTH, "temperature": 1, "n": 128, "draft_tokens": draft_tokens}
    results = run(engine, *({**base, **CASES[name], "seed": i if seeded else None} for i in range(samples // 128)))
    assert [result.error for result in results if result.error] == []
    assert sum(result.drafted for result in results) > 0
    seen, answers = Counter(tuple(choice.tokens) for result in results for choice in result.choices), exact(name)
    if not seen.keys() <= answers.keys():
        return 0.0
    bins = [[0, 0.0]]  # neighbouring answers are pooled until each bin expects at least 20
    for answer in sorted(answers, key=lambda answer: (answers[answer] * samples < 20, answer)):
        if bins[-1][1] >= 20:
            bins.append([0, 0.0])
        bins[-1][0] += seen[answer]
        bins[-1][1] += answers[answer] * samples
    if bins[-1][1] < 20:
        bins[-2:] = [np.sum(bins[-2:], axis=0)]
    return chisquare(*np.transpose(bins)).pvalue


def engine_with(draft):
    return table_engine(
        TARGET, DRAFTS[draft], {"momentum": Momentum}, max_sequences=1024, step_tokens=8192, max_context=32
    )


@pytest.mark.parametrize(("case", "draft", "rule"), list(product(CASES, DRAFTS, ["rejection", "shared_noise"])))
def test_answers_follow_the_exact_distribution(case, draft, rule):
    assert p_value(engine_with(draft), case, seeded=rule == "shared_noise") > THRESHOLD


@pytest.mark.parametrize("case", ["plain", "soft_mix", "stops", "bad_words", "min_tokens", "dry", "regex", "hard_mix"])
def test_drafting_unseen_and_verifying_all_positions_at_once_is_exact(case):
    assert p_value(like_a_gpu(engine_with("good")), case) > THRESHOLD


def test_a_draft_that_draws_no_token_on_a_gpu_is_exact():
    engine = like_a_gpu(engine_with("good"))
    engine.drafter.proposers[-1].model.table[:, A] = np.nan
    assert p_value(engine, "plain") > THRESHOLD


@pytest.mark.parametrize("draft", ["good", "hostile"])
def test_giving_rows_only_to_proposals_that_look_likely_is_exact(draft):
    engine = engine_with(draft)
    engine.drafter.planner.worth_a_row = lambda drafts: [draft for draft in drafts if draft.survival > 0.5]
    engine.drafter.planner.best_count = lambda gains, price: len(gains)
    assert p_value(engine, "plain", samples=4 * SAMPLES, draft_tokens=None) > THRESHOLD


@pytest.mark.parametrize("case", ["plain", "hard_mix"])
@pytest.mark.parametrize("rule", ["rejection", "shared_noise"])
@pytest.mark.parametrize("sequences", [1, 1024])
def test_a_self_draft_is_exact_alone_with_its_look_ahead_and_in_a_batch(case, rule, sequences):
    copy = TARGET + np.random.default_rng(6).normal(0, 0.7, TARGET.shape)
    settings = {"max_sequences": sequences, "step_tokens": 8192, "max_context": 32}
    engine = table_engine(TARGET, copy + DRAFTS["good"] - TARGET, {"momentum": Momentum}, copy=copy, **settings)
    [self_draft] = (proposer for proposer in engine.drafter.proposers if proposer.name == "self")
    self_draft.look_ahead.planner.best_count = lambda gains, price: len(gains)
    is_ready, hits = self_draft.is_ready, []
    self_draft.is_ready = lambda draft: hits.append(is_ready(draft)) or hits[-1]
    assert p_value(engine, case, seeded=rule == "shared_noise") > THRESHOLD
    assert any(hits) == (sequences == 1)


def test_a_verifier_that_skips_the_processors_on_proposals_is_caught(monkeypatch):
    correct = Scheduled.row

    def unprocessed_past_the_first(self, ahead, chain):
        return correct(self, ahead, Chain([]) if ahead and not chain.forked else chain)

    monkeypatch.setattr(Chain, "fork", lambda chain: Chain(chain.entries, forked=True, share=chain.share))
    monkeypatch.setattr(Scheduled, "row", unprocessed_past_the_first)
    assert p_value(engine_with("good"), "frequency") < THRESHOLD


def test_a_verifier_that_uses_the_unprocessed_q_is_caught(monkeypatch):
    correct = DraftModelProposer._sample

    def with_raw_q(self, drafts, rows, logits):
        raw = logits.softmax(-1)
        return {draft: replace(proposal, q=raw) for draft, proposal in correct(self, drafts, rows, logits).items()}

    monkeypatch.setattr(DraftModelProposer, "_sample", with_raw_q)
    assert p_value(engine_with("good"), "frequency") < THRESHOLD


def test_a_proposer_that_drops_a_proposal_after_seeing_it_is_caught(monkeypatch):
    correct = DraftModelProposer._sample

    def only_the_likeliest(self, drafts, rows, logits):
        proposals = correct(self, drafts, rows, logits)
        return {draft: it for draft, it in proposals.items() if it.token == it.q[it.q_row].argmax()}

    monkeypatch.setattr(DraftModelProposer, "_sample", only_the_likeliest)
    assert p_value(engine_with("good"), "plain") < THRESHOLD
