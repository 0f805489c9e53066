import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem.workers.checkpoint.weights import Weights
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models import load
from tandem.workers.models.base import Batch, Span, StatePlan
from tandem.workers.models.cpu.model import CpuModel
from tandem.workers.models.load import load_model
from tests.workers.models import zoo

CPU = EngineConfig(device="cpu")


@pytest.fixture
def copy_of(folder_of, tmp_path):
    def copy(name, **changes):
        folder = shutil.copytree(folder_of(name), tmp_path / "copy")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
        return folder

    return copy


def assert_refused(folder, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        load_model(str(folder), CPU)
    assert "\n" not in str(caught.value)


def test_our_architectures_take_the_fused_path(folder_of):
    assert all(isinstance(load_model(str(folder_of(name)), CPU), CpuModel) for name in zoo.FUSED)


def test_the_fused_path_imports_no_modelling_code(folder_of):
    script = (
        "import sys; from tandem.workers.config import EngineConfig; from tandem.workers.models.load import load_model;"
        "load_model(sys.argv[1], EngineConfig(device='cpu', threads=2));"
        "sys.exit('transformers.modeling_utils' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder_of("llama yarn")], check=True)


def test_a_draft_is_rounded_more_than_int8_and_less_than_int4(folder_of):
    name, tokens = str(folder_of("llama")), zoo.some_tokens(20)
    exact = zoo.logits_of(load_model(name, CPU), tokens)
    int8, int4 = (load_model(name, EngineConfig(device="cpu", quantize=bits)) for bits in ("int8", "int4"))
    errors = [(zoo.logits_of(model, tokens) - exact).std() for model in (int8, load_model(name, CPU, draft=True), int4)]
    assert 0 < errors[0] < errors[1] < errors[2] < exact.std()  # unrelated logits would differ by 1.4 deviations


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_float16_kv_cache_is_half_the_size_and_nearly_exact(folder_of, name):
    wide, narrow = (
        load_model(str(folder_of(name)), EngineConfig(device="cpu", kv_cache_dtype=t)) for t in (None, "float16")
    )
    assert narrow.block_bytes * 2 == wide.block_bytes
    exact, close = (zoo.logits_of(model, zoo.some_tokens(70)) for model in (wide, narrow))
    assert 0 < (close - exact).std() < 2e-3 * exact.std()


@pytest.mark.parametrize(("asked", "given"), [(None, zoo.CONTEXT), (4, 4), (10**6, zoo.CONTEXT)])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_context_is_the_shorter_of_the_models_and_the_one_asked_for(folder_of, name, asked, given):
    assert load_model(str(folder_of(name)), EngineConfig(device="cpu", max_context=asked)).max_context == given


def test_a_pool_takes_memory_only_where_it_is_written(folder_of):
    model = load_model(str(folder_of("llama")), CPU)
    before, blocks = psutil.Process().memory_info().rss, 2**30 // model.block_bytes
    model.allocate(blocks)
    model.forward(Batch.pack([Span([1, 2], 0, [blocks - 1], 1)]))
    assert model.kv_cache.data.nbytes == blocks * model.block_bytes
    assert psutil.Process().memory_info().rss - before < 2**26


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (Span([zoo.VOCAB], 0, [0], 1), f"token id {zoo.VOCAB} is outside"),
        (Span([-1], 0, [0], 1), "token id -1 is outside"),
        (Span([1], 16, [0], 1), "position 16 is outside"),
        (Span([1], zoo.CONTEXT, [0] * 40, 1), f"position {zoo.CONTEXT} is outside"),
        (Span([1], 0, [2], 1), "block 2 is outside"),
        (Span([1], 0, [0], 2), "logit row -1 is outside"),
    ],
)
def test_a_batch_that_reaches_out_of_bounds_never_reaches_a_kernel(folder_of, name, span, cause):
    model = load_model(str(folder_of(name)), CPU)
    model.allocate(2)
    with pytest.raises(ValueError, match=cause):
        model.forward(Batch.pack([span]))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", zoo.rope("dynamic", factor=2.0), "rotary scaling 'dynamic' changes with the length"),
        ("llama", {"model_type": "nonesuch"}, "cannot be read.*nonesuch"),
        ("llama", {"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ("llama", {"intermediate_size": 300}, r"shape \(301, 72\), but config.json implies \(300, 72\)"),
        ("llama", {"num_key_value_heads": 4}, "6 heads cannot share 4"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok 5, which must be from 1 to 4"),
        ("mixtral", {"num_local_experts": 5}, r"gate.weight of shape \(4, 72\)"),
        ("granitemoe", {"intermediate_size": 300}, r"input_linear.weight of shape \(4, 602, 72\)"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("gpt2", {"n_layer": 3}, "lacks the tensor transformer.h.2"),
        ("gemma2", {"use_bidirectional_attention": True}, "not causal"),
        ("qwen2", {"layer_types": ["linear_attention", "full_attention"]}, "layers of type 'linear_attention'"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused_in_one_line(copy_of, name, changes, cause):
    assert_refused(copy_of(name, **changes), cause)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("rwkv", {}, "recurrent"),
        ("bloom", {}, "attention interface"),
        ("bert", {}, "not causal"),
        ("mamba2", {}, "whose recurrence no kernel here computes"),
        ("jamba", {}, "whose recurrence no kernel here computes"),
        ("lfm2", {"full_attn_idxs": [1]}, "layers of type 'conv'"),
        ("glm_moe_dsa", {}, "tokens that an indexer picks"),
        ("qwen3_5_text", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "no attention layer"),
        ("llama4_text", {"attention_chunk_size": 24}, "chunked attention"),
        ("vit", {}, "no causal language model"),
    ],
)
def test_an_architecture_that_cannot_run_is_refused_from_its_config_alone(tmp_path, kind, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **settings}))
    assert_refused(tmp_path, rf"\({kind}\) is not supported: .*{cause}")


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_only_the_text_model_of_a_multimodal_checkpoint_is_read_or_counted(folder_of, copy_of, name):
    file, tokens = copy_of(name) / "model.safetensors", zoo.some_tokens(5)
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    vision = {key: torch.zeros(1, dtype=torch.int8) for key in tensors if "visual" in key}
    save_file(tensors | vision, file)
    assert vision
    assert Weights(name, file.parent).parameters == sum(tensors[key].numel() for key in tensors.keys() - vision.keys())
    damaged, usual = (load_model(str(folder), CPU) for folder in (file.parent, folder_of(name)))
    assert zoo.same_bits(zoo.logits_of(damaged, tokens), zoo.logits_of(usual, tokens))


def test_layers_that_share_keys_and_values_store_them_once(folder_of):
    assert len(load_model(str(folder_of("gemma4")), CPU).kv_cache.layers) == 2


@pytest.mark.parametrize(
    ("start", "state", "cause"),
    [
        (3, StatePlan(), "cannot go on from a state at position 0"),
        (40, StatePlan(1, 0), "cannot go on from a state at position 1"),
        (1, StatePlan(2, 0), "cannot go on from a state at position 2"),
        (1, StatePlan(1, 2), "slot 2 is outside"),
        (0, StatePlan(saves=[(1, -1)]), "slot -1 is outside"),
        (0, StatePlan(saves=[(2, 0)]), "cannot save states"),
    ],
)
def test_a_state_that_is_out_of_reach_never_reaches_a_kernel(folder_of, start, state, cause):
    model = load_model(str(folder_of("granitemoehybrid")), CPU)
    model.allocate(3)
    model.recurrent_state.allocate(2)
    with pytest.raises(ValueError, match=cause):
        model.forward(Batch.pack([Span([1], start, [0, 1, 2], 1, state)]))


def test_a_model_that_ignores_its_positions_is_found_out(folder_of, monkeypatch):
    from transformers import GPT2Model

    forward = GPT2Model.forward
    monkeypatch.setattr(GPT2Model, "forward", lambda *args, position_ids, **kwargs: forward(*args, **kwargs))
    assert_refused(folder_of("gpt2"), "depend on more than")


@pytest.mark.parametrize("names", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_table_may_be_stored_under_either_name(folder_of, copy_of, names):
    file, tokens = copy_of("llama") / "model.safetensors", zoo.some_tokens(5)
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in names}, file)
    moved, usual = (load_model(str(folder), CPU) for folder in (file.parent, folder_of("llama")))
    assert zoo.same_bits(zoo.logits_of(moved, tokens), zoo.logits_of(usual, tokens))


def test_a_cut_off_checkpoint_is_refused(copy_of):
    file = copy_of("llama") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(file.parent, "damaged weights")


def test_integer_weights_are_refused(copy_of):
    file = copy_of("llama") / "model.safetensors"
    save_file({key: tensor.char() for key, tensor in load_file(file).items()}, file)
    assert_refused(file.parent, "as I8, which no quantization_config")


def test_a_model_that_does_not_fit_in_memory_is_refused_before_it_loads(folder_of, monkeypatch):
    size = (folder_of("llama") / "model.safetensors").stat().st_size
    monkeypatch.setattr(load, "free_ram", lambda: size * 3 // 4)
    assert_refused(folder_of("llama"), "GB is free.*--quantize int8")
    assert load_model(str(folder_of("llama")), EngineConfig(device="cpu", quantize="int8")).vocab_size == zoo.VOCAB
