from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.base import Batch, Part, Span, StatePlan
from tandem.workers.models.cuda import graphs
from tandem.workers.models.cuda.model import CudaModel
from tandem.workers.models.pipeline.stage import Stage
from tests.workers.models import zoo
from tests.workers.models.cuda.models import VOCAB, load, save_random

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0, "original_max_position_embeddings": 32}
FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "mistral": {"sliding_window": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1},
    "qwen3": {"head_dim": 20, "tie_word_embeddings": True, "num_attention_heads": 3, "num_hidden_layers": 1},
    "smollm3": {"no_rope_layers": [0], "num_hidden_layers": 1},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "num_hidden_layers": 1},
    "granitemoe": {**zoo.MULTIPLIERS, "num_local_experts": 2, "num_experts_per_tok": 1, "num_hidden_layers": 1},
    "granite": {**zoo.MULTIPLIERS, "num_hidden_layers": 1},
    "gemma3_text": {**zoo.GEMMA3, "head_dim": 16, "sliding_window": 3},
}
THROUGH_TRANSFORMERS = {
    "gpt2": {"num_key_value_heads": 2, "num_hidden_layers": 1},
    "gemma2": {"head_dim": 16, "sliding_window": 3, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1, "num_hidden_layers": 1},
}
A, B = [5, 9, 2, 77, 31, 8], [40, 3, 3]


def poison(model):
    for tensor in (*model.kv_cache.keys, *model.kv_cache.values):
        tensor.fill_(torch.nan)


@pytest.mark.parametrize("kind", [*FUSED, *THROUGH_TRANSFORMERS])
def test_packed_and_paged_logits_are_those_of_transformers(kind, tmp_path):
    module = save_random(tmp_path, kind, **(FUSED | THROUGH_TRANSFORMERS)[kind])
    a, b = (module(torch.tensor([tokens])).logits[0] for tokens in (A, B))
    model = load(tmp_path)
    assert isinstance(model, CudaModel) == (kind in FUSED)
    model.allocate(3)
    assert model.forward(Batch.pack([Span([*A[:3], 1], 0, [2], 0)])).shape == (0, VOCAB)  # its last is rolled back
    logits = model.forward(Batch.pack([Span(B, 0, [1], 1), Span(A[3:], 3, [2], 3)]))
    torch.testing.assert_close(logits, torch.cat([b[-1:], a[3:]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama4", "nemotron_h"])
def test_experts_with_their_own_router_or_without_a_gate_have_their_classs_logits(folder_of, name):
    torch.testing.assert_close(
        zoo.logits_of(load(folder_of(name)), B), zoo.own_logits(folder_of(name), B), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("llama", {"quantize": "int8"}), ("gpt2", {})])
def test_logits_are_not_rounded_to_the_models_type(kind, settings, tmp_path):
    module = save_random(tmp_path, kind, **(THROUGH_TRANSFORMERS.get(kind) or {"num_hidden_layers": 1}))
    logits = zoo.logits_of(load(tmp_path, torch.float16, **settings), B)
    assert logits.dtype == torch.float32 and (logits != logits.half()).float().mean() > 0.9
    torch.testing.assert_close(logits, module(torch.tensor([B])).logits[0], atol=0.15 if settings else 0.03, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_tokens_that_are_still_on_the_device_are_read_from_there(kind, tmp_path):
    save_random(tmp_path, kind, **(THROUGH_TRANSFORMERS.get(kind) or {"num_hidden_layers": 1}))
    expected = zoo.logits_of(model := load(tmp_path), [40, 3, 7])
    batch = replace(Batch.pack([Span([40, -3, -1], 0, [0], 3)]), pending=torch.tensor([7, 9, 3]))
    assert torch.equal(model.forward(batch), expected)


def test_two_stages_give_the_bits_of_the_whole_and_the_hidden_states_of_transformers(tmp_path):
    module, batch = save_random(tmp_path, "granite", **zoo.MULTIPLIERS), Batch.pack([Span(B, 0, [0], 2)])
    whole, first, second = stages = [Stage(EngineConfig()) for _ in range(3)]
    for stage, layers in zip(stages, (None, range(1), range(1, 2)), strict=True):
        stage.target = load(tmp_path, torch.float16, part=Part(layers, aux_layers=(0, 1)))
        stage.allocate(1)
    output, split = whole.run(batch, None, False), second.run(batch, first.pass_on(batch, None, False), False)
    assert zoo.same_bits(split.logits, output.logits) and torch.equal(split.hidden_states, output.hidden_states)
    expected = torch.cat(module(torch.tensor([B]), output_hidden_states=True).hidden_states[:2]).transpose(0, 1)
    torch.testing.assert_close(output.hidden_states.float(), expected, atol=0.01, rtol=0)
    with pytest.raises(ValueError, match=r"needs hidden states of shape \(3, 48\)"):
        second.run(batch, None, False)


def test_padding_and_what_earlier_batches_left_in_the_static_array_change_nothing(tmp_path, monkeypatch):
    save_random(tmp_path, "llama", num_hidden_layers=1)
    batches = [
        [Span(A, 0, [1], 2), Span(B[:2], 0, [3], 1)],  # fills the padded shape of 8 rows
        [Span(A[:5], 6, [1], 5)],  # the same padded shape, with fewer spans
        [Span(A * 2, 11, [1, 4], 1), Span(B[2:], 2, [3], 1)],  # across a block's edge
        [Span(B[:1], 23, [1, 4], 1), Span(B[:2], 3, [3], 2)],
    ]
    runs = []
    for sizes in (graphs.SIZES, (1,)):
        monkeypatch.setattr(graphs, "SIZES", sizes)
        model = load(tmp_path)
        model.allocate(5)
        poison(model)
        runs.append(
            ([model.forward(Batch.pack(spans)) for spans in batches], model.kv_cache.keys, model.kv_cache.values)
        )
    assert all(logits.isfinite().all() for logits in runs[0][0])
    torch.testing.assert_close(*runs, atol=1e-5, rtol=0, equal_nan=True)  # padding wrote to no slot either


@pytest.mark.parametrize("names", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_table_is_held_once_under_whichever_names_it_is_stored(names, tmp_path):
    module = save_random(tmp_path, "llama", tie_word_embeddings=True, num_hidden_layers=1)
    file = tmp_path / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in names}, file)
    model = load(tmp_path)
    assert model.architecture.lm_head is model.architecture.embed_tokens
    model.allocate(1)
    logits = model.forward(Batch.pack([Span(B, 0, [0], len(B))]))
    torch.testing.assert_close(logits, module(torch.tensor([B])).logits[0], atol=1e-4, rtol=0)


def test_an_index_out_of_range_never_reaches_a_kernel(tmp_path):
    save_random(tmp_path, "llama")
    model = load(tmp_path)
    model.allocate(2)
    for span, culprit in ((Span([VOCAB], 0, [0], 1), "token id"), (Span([1], 0, [2], 1), "block")):
        with pytest.raises(ValueError, match=culprit):
            model.forward(Batch.pack([span]))


def test_heads_too_large_for_shared_memory_are_refused_by_name(tmp_path):
    save_random(tmp_path, "llama", head_dim=1024, num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"llama.*size 1024.*at most 512"):
        load(tmp_path)


def test_a_bias_of_the_head_is_added(tmp_path):
    module = save_random(tmp_path, "llama", num_hidden_layers=1)
    file, bias = tmp_path / "model.safetensors", torch.arange(VOCAB) / 10
    save_file({key: tensor.clone() for key, tensor in load_file(file).items()} | {"lm_head.bias": bias}, file)
    model = load(tmp_path)
    model.allocate(1)
    logits = model.forward(Batch.pack([Span(B, 0, [0], len(B))]))
    torch.testing.assert_close(logits, module(torch.tensor([B])).logits[0] + bias, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid"])
def test_a_recurrent_state_is_saved_shared_and_goes_on_past_a_rejection(folder_of, name):
    a, b = (zoo.own_logits(folder_of(name), tokens) for tokens in (A, A[:1] + B))
    model = load(folder_of(name))
    model.allocate(2)
    model.recurrent_state.allocate(3)
    first = Span([*A[:4], 1], 0, [0], 0, StatePlan(saves=[(1, 2), (2, 0)]))  # two draft tokens hold, and one does not
    model.forward(Batch.pack([Span(A[:1], 0, [1], 0), first]))
    spans = [Span(B, 1, [1], 3, StatePlan(1, 2, [(4, 1)])), Span(A[4:], 4, [0], 2, StatePlan(2, 0, [(6, 0)]))]
    torch.testing.assert_close(model.forward(Batch.pack(spans)), torch.cat([b[1:], a[4:]]), atol=1e-4, rtol=0)
