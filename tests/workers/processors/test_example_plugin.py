import pytest
from tandem_example_plugin import Boost, ThinkingBudget

from tandem.testing import check_processor
from tests.workers.harness import COUNT, ask
from tests.workers.processors.rows import chain_of, ids_of, named, processed, random_logits


def test_boost_multiplies_one_logit():
    changed = (
        processed(chain_of(plugins={"boost": Boost}, processors=[named("boost", token_id=9, factor=4)]))
        / random_logits()[0]
    )
    assert changed[9] == 4 and (changed != 1).sum() == 1


@pytest.mark.parametrize("way", ["off", "draft", "ngram", "self"])
def test_a_section_that_the_prompt_opened_is_closed_when_its_budget_is_spent(engines, way):
    closing, fields = ids_of("</think>"), {"prompt": COUNT + "<think>", "max_tokens": 24, "ignore_eos": True}
    free = ask(engines["off"], **fields).tokens
    for budget in range(7):
        tokens = ask(
            engines[way], **fields, draft_tokens=4, processors=[named("thinking_budget", budget=budget)]
        ).tokens
        assert tokens[: budget + len(closing)] == free[:budget] + closing
        assert tokens[budget + len(closing) :][: len(closing)] != closing


@pytest.mark.parametrize(
    ("prompt", "output", "forced"),
    [
        ("x", "red fox red fox red fox", False),
        ("<think>a</think>", "red fox red fox red fox", False),
        ("x", "<think>####", True),
        ("x", "<think>###", False),
        ("<thi", "nk>####", True),
        ("<think>", "####</think>######", False),
        ("<think>", "####</think><think>####", True),
    ],
)
def test_only_an_open_section_is_counted(prompt, output, forced):
    chain = chain_of(plugins={"think": ThinkingBudget}, processors=[named("think", budget=4)])
    assert (processed(chain, ids_of(output), ids_of(prompt)).isfinite().sum() == 1) == forced


def test_the_thinking_budget_passes_the_plugin_check():
    check_processor(ThinkingBudget, {"budget": 5}, prompts=["hello <think>"])
