"""Tiny random models of many architectures, and transformers' own float32 logits for them."""

from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tandem.workers.checkpoint.weights import Weights
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.base import BLOCK_SIZE, WHOLE, Batch, Span
from tandem.workers.models.cpu.backend import CpuBackend
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.model import CpuModel
from tandem.workers.models.cpu.packer import INT4, INT8, Packer
from tandem.workers.models.support import read_config
from tandem.workers.models.transformers_loader import load_module
from tandem.workers.models.transformers_model import TransformersModel

VOCAB, CONTEXT = 211, 512
# No size is a multiple of a vector, a panel or a group.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 301,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 45}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 10}
LATENT |= {"num_key_value_heads": 6, "head_dim": None}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"factor": 8.0, "original_max_position_embeddings": 64}
LLAMAS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama linear": ("llama", rope("linear", factor=4.0)),
    "llama llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama yarn": ("llama", rope("yarn", **SHORT)),
    "mistral": ("mistral", {"sliding_window": 19}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 64, "num_key_value_heads": 1}),
}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.22}
MULTIPLIERS |= {"logits_scaling": 1.5, "rms_norm_eps": 0.01}  # an epsilon large enough for its scale to show
GEMMA3 = {
    "sliding_window": 11,
    "query_pre_attn_scalar": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
QWEN_EXPERTS = {"num_experts": 70, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
MIXTURES = {
    "mixtral": ("mixtral", {**EXPERTS, "sliding_window": 21}),
    "qwen3_moe": ("qwen3_moe", {**QWEN_EXPERTS, "num_experts": 5, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe, not renormalized": ("qwen3_moe", {**QWEN_EXPERTS, "decoder_sparse_step": 2}),
    "granitemoe": ("granitemoe", {**EXPERTS, **MULTIPLIERS, "intermediate_size": 301, "head_dim": None}),
}
FUSED = (
    LLAMAS
    | MIXTURES
    | {
        "smollm3": ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 17}),
        "granite": ("granite", {"attention_bias": True, "mlp_bias": True, "head_dim": None, **MULTIPLIERS}),
        "gemma3": ("gemma3_text", GEMMA3),
        "gemma3 with vision": (
            "gemma3",
            dict.fromkeys(SIZES) | {"text_config": SIZES | GEMMA3, "vision_config": VISION},
        ),
    }
)


def multimodal(kind, text, vision):
    return kind, dict.fromkeys(SIZES) | {"text_config": SIZES | text, "vision_config": vision}


GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 11}
GEMMA4 |= {"global_head_dim": 24, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 2}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 21}
GEMMA4 |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB, "final_logit_softcapping": 9.0}
LLAMA4 = {
    "attention_chunk_size": 32,
    "no_rope_layers": [1, 0],
    "floor_scale": 5,
    "intermediate_size_mlp": 50,
    **EXPERTS,
}
DELTA_NET = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12}
DELTA_NET |= {"linear_value_head_dim": 10, "head_dim": 16}
SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 19, "linear_value_head_dim": 64}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
QWEN_VISION |= {"num_position_embeddings": 4, "patch_size": 2, "deepstack_visual_indexes": []}
NEMOTRON = {"hybrid_override_pattern": "M*EM-", "num_hidden_layers": None, "mamba_num_heads": 4, "mamba_head_dim": 10}
NEMOTRON |= {"n_groups": 2, "ssm_state_size": 12, "n_routed_experts": 4, "moe_intermediate_size": 21}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 19}
GRANITE4 = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 12, "mamba_d_conv": 3}
GRANITE4 |= {"shared_intermediate_size": 19, "head_dim": None, **EXPERTS}
BEYOND_LLAMA = ("smollm3", "granite", "gemma3", "mixtral", "qwen3_moe", "granitemoe")
OTHERS = {
    "gemma4": multimodal("gemma4", GEMMA4, VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}),
    "llama4": multimodal("llama4", LLAMA4, VISION | {"projector_input_dim": 8, "projector_output_dim": 8}),
    "mistral3": multimodal("mistral3", {}, VISION),
    "qwen3_vl": multimodal("qwen3_vl", rope("default", mrope_section=[2, 2, 2]), QWEN_VISION),
    "qwen3_5": multimodal("qwen3_5", DELTA_NET, QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | SHARED_EXPERT),
    "qwen3_next": ("qwen3_next", DELTA_NET | SHARED_EXPERT),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "granitemoehybrid": ("granitemoehybrid", GRANITE4),
    "llama with gelu": ("llama", {"hidden_act": "gelu"}),
    "gemma2": ("gemma2", {"sliding_window": 11, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": None, "head_dim": None}),
    "stablelm": ("stablelm", {"head_dim": None, "partial_rotary_factor": 0.5}),  # passes no keywords to attention
    "deepseek_v3": ("deepseek_v3", LATENT),  # values narrower than keys
    "phimoe": ("phimoe", {"sliding_window": 13, **EXPERTS}),  # its window is in the mask alone
    "gpt_oss": ("gpt_oss", {"sliding_window": 9, **EXPERTS, **rope("default")}),  # attention sinks
}


def whole_model(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def write_model(folder, kind, settings, dtype=torch.bfloat16, **saving):
    config = AutoConfig.for_model(kind, **{k: v for k, v in (SIZES | settings).items() if v is not None})
    random_model(config).to(dtype).save_pretrained(folder, **saving)
    return folder


def random_model(config):
    torch.manual_seed(0)
    model, generator = whole_model(config).from_config(config), torch.Generator().manual_seed(0)
    for weight in model.parameters():  # transformers' initial weights are too small for a fault in attention to show
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = weight.data + 0.2 * noise if weight.dim() == 1 else 0.15 * noise
    for part in model.modules():
        if hasattr(part, "A_log"):  # a state that fades slowly, so that a fault in it shows for long
            part.A_log.data = torch.linspace(-5, 0, len(part.A_log))
    return model


def own_logits(folder, tokens):
    model = whole_model(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def load(folder, path, *, threads=1, int8=False, int4=False, part=WHOLE, **chip):
    """A model on the path that is named, whichever load_model would choose."""
    config, weights = read_config("tiny", folder), Weights("tiny", folder)
    packer = Packer(weights, replace(host(), **chip), thread_pool_of(threads), INT8 if int8 else INT4 if int4 else None)
    if path == "fused":
        return CpuModel(architecture_of(config)(config, packer, CONTEXT, part), packer, CONTEXT)
    module = load_module(weights, config)
    return TransformersModel("tiny", module, CpuBackend(module, packer), CONTEXT)


def some_tokens(count, seed=0):
    return torch.randint(VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits_of(model, tokens):
    """Every position's logits, from one pass over a fresh KV cache."""
    blocks = -(-len(tokens) // BLOCK_SIZE)
    model.allocate(blocks)
    return model.forward(Batch.pack([Span(tokens, 0, range(blocks), len(tokens))]))


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.view(torch.int32), b.view(torch.int32))
