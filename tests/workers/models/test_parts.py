"""A model loaded in parts, and the hidden states of chosen layers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.base import Batch, Part, Span
from tandem.workers.models.load import load_model
from tests.workers.models import zoo

TOKENS = zoo.some_tokens(40)
BATCH = Batch.pack([Span(TOKENS, 0, [2, 0, 3], 5), Span(TOKENS[::-1][:9], 0, [1], 1)])


def loaded(folder, **part):
    model = zoo.load(folder, "fused", part=Part(**part))
    model.allocate(4)
    return model


@pytest.mark.parametrize("name", ["llama", "qwen2", "smollm3", "gemma3", "granitemoe", "qwen3_moe"])
def test_parts_in_a_row_give_the_bits_of_the_whole_and_share_its_kv_cache(name, folder_of):
    whole, first, last = (loaded(folder_of(name), layers=layers) for layers in (None, range(1), range(1, 2)))
    passed_on = first.run(BATCH)
    assert passed_on.logits.shape == (0, zoo.VOCAB)
    assert zoo.same_bits(last.run(BATCH, passed_on.hidden_states[:, -1]).logits, whole.forward(BATCH))
    assert len(first.kv_cache.layers) == len(last.kv_cache.layers) == 1


@pytest.mark.parametrize("name", ["llama", "gemma3", "granite"])
def test_the_hidden_states_that_are_asked_for_are_those_of_transformers_and_change_no_logit(name, folder_of):
    output = loaded(folder_of(name), aux_layers=(0, 1, 2)).run(BATCH)
    assert zoo.same_bits(output.logits, loaded(folder_of(name)).forward(BATCH))
    module = AutoModelForCausalLM.from_pretrained(folder_of(name), dtype=torch.float32)
    module.model.norm = torch.nn.Identity()
    with torch.no_grad():
        expected = torch.stack(module(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states, 2)[0]
    torch.testing.assert_close(output.hidden_states[: len(TOKENS)], expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("stablelm", Part(range(1)), r"\(stablelm\) cannot be split into stages"),
        ("llama", Part(aux_layers=(1, 3)), r"must ascend from 0 to 2 .*\(got \[1, 3\]\)"),
    ],
)
def test_a_part_that_a_model_does_not_have_is_refused(name, part, message, folder_of):
    with pytest.raises(StartupError, match=message):
        load_model(str(folder_of(name)), EngineConfig(), part=part)
