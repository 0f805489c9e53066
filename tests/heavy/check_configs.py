"""The config.json of widely served models, shrunk and with random weights, against transformers in float32.

MODEL_CONFIGS names a folder of such files, each as PUBLISHER--MODEL.json.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.cpu.jit import program
from tandem.workers.models.load import check_model, load_model
from tests.workers.checkpoint.quantization.writers import gpt_oss_experts, layers_in, rewrite
from tests.workers.models import zoo
from tests.workers.models.invariance import check_invariance

FOLDER = os.environ.get("MODEL_CONFIGS")
FILES = sorted(Path(FOLDER).glob("*.json")) if FOLDER else []
REFUSED = {"glm_moe_dsa": "tokens that an indexer picks"}  # by model_type
LAYERS = 6  # enough for every kind of layer in each model
# A size that a config has is lowered to this. Every other setting stays as it was published.
MOST = {"num_hidden_layers": LAYERS, "hidden_size": 160, "intermediate_size": 96, "intermediate_size_mlp": 96}
MOST |= {"vocab_size": zoo.VOCAB, "vocab_size_per_layer_input": zoo.VOCAB, "pad_token_id": 0}
MOST |= {"bos_token_id": 1, "eos_token_id": 2}
MOST |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
MOST |= {"head_dim": 32, "global_head_dim": 64, "rotary_dim": 16, "sliding_window": 19, "attention_chunk_size": 32}
MOST |= {"num_experts": 16, "num_local_experts": 16, "n_routed_experts": 16, "n_group": 4, "topk_group": 2}
MOST |= {"num_experts_per_tok": 3, "top_k_experts": 3, "moe_intermediate_size": 48}
MOST |= {"shared_expert_intermediate_size": 48, "moe_shared_expert_intermediate_size": 48}
MOST |= {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
MOST |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "mamba_num_heads": 8, "n_groups": 2}
VISION = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION |= {
    "num_attention_heads": 2,
    "deepstack_visual_indexes": [],
    "projector_input_dim": 8,
    "projector_output_dim": 8,
}
WRITERS = {"fp8": layers_in((r"(_proj(_with_mqa)?|\.w[123])\.weight$", "block FP8")), "mxfp4": gpt_oss_experts}

pytestmark = pytest.mark.skipif(not FILES, reason="MODEL_CONFIGS names no folder of config files")


def shrink(config):
    if "text_config" in config:
        vision = config.get("vision_config", {}) | VISION
        return config | {"text_config": shrink(config["text_config"]), "vision_config": vision}
    small = config | {key: min(config[key], most) for key, most in MOST.items() if config.get(key)}
    if "kv_lora_rank" in small:  # latent attention has a key and a value for each head
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small | {key: config[key][:LAYERS] for key in ("layer_types", "hybrid_override_pattern") if key in config}


def write(folder, config):
    """A checkpoint with this very config.json, quantized if it says so, and one with its values for transformers."""
    settings = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    kind = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")  # the class that Kimi's config names
    model = zoo.random_model(AutoConfig.for_model(kind, **json.loads(json.dumps(settings))))
    for weight in model.parameters():
        weight.data *= 0.5 if weight.dim() > 1 else 1  # for a wider and deeper model than the zoo's
    model.bfloat16().save_pretrained(folder / "plain")
    quantization = config.get("quantization_config")
    writer = WRITERS[quantization["quant_method"]] if quantization else lambda key, tensor: None
    served, reference = rewrite(folder / "plain", folder, quantization, writer)
    (served / "config.json").write_text(json.dumps(config))
    return served, reference


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_model_has_its_own_logits_and_invariant_bits_or_is_refused_for_its_reason(file, tmp_path, monkeypatch):
    config = json.loads(file.read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    if reason := REFUSED.get(config["model_type"]):
        with pytest.raises(StartupError, match=reason):
            check_model(str(tmp_path))
        return
    check_model(str(tmp_path))  # at its full size
    served, reference = write(tmp_path, shrink(config))
    monkeypatch.setattr(program, "SHARED_WORK", 0)
    settings = {"device": "cpu", "kv_cache_dtype": "float32", "max_context": zoo.CONTEXT}
    models = [load_model(str(served), EngineConfig(threads=threads, **settings)) for threads in (1, 2)]
    tokens = zoo.some_tokens(100)
    logits, expected = zoo.logits_of(models[0], tokens), zoo.own_logits(reference, tokens)
    if config.get("quantization_config", {}).get("quant_method") == "mxfp4":
        # A product with 4-bit weights rounds its inputs, so only the same values as floats give transformers' logits.
        assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.03
        logits = zoo.logits_of(load_model(str(reference), EngineConfig(**settings)), tokens)
    print(f"{file.stem}: {type(models[0]).__name__}, off by {(logits - expected).abs().max():.1e} at most")
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    check_invariance(models, examples=4)
