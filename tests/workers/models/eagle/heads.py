"""Tiny EAGLE-3 heads, and their logits in plain torch. tests/heavy/check_eagle.py holds both to `speculators`."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, silu

from tandem.workers.checkpoint.base import open_head
from tandem.workers.config import EngineConfig
from tandem.workers.models.base import Batch, Span
from tandem.workers.models.eagle.load import load_head, target_part
from tandem.workers.models.load import load_model

THETA, EPSILON = 100.0, 1e-5
BLOCKS = [3, 0, 2, 1]
LAYER = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYER |= {"head_dim": 12, "intermediate_size": 50, "rms_norm_eps": EPSILON, "rope_theta": THETA}
SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
# Each is the head's options, and what its layer's config has beyond LAYER.
VARIANTS = {
    "plain": ({}, {}),
    "norm_before_residual": ({"norm_before_residual": True}, {"attention_bias": True}),
    "norm_before_fc": ({"norm_before_fc": True, "norm_before_residual": True}, {}),
    "fc_norm and norm_output": ({"fc_norm": True, "norm_output": True}, {"model_type": "qwen3"}),
    "two layers, one sliding": ({"norm_before_residual": True}, SLIDING),
    "whole vocabulary, two states": ({"draft_vocab_size": None, "eagle_aux_hidden_state_layer_ids": [0, 2]}, {}),
}


def write_head(folder, target, options=None, layer=None, *, ids=None):
    """A random head for the model in `target`. `ids` are the tokens that it has; by default, two of every three."""
    config = json.loads(Path(target, "config.json").read_text())
    config = config.get("text_config", config)
    vocab, theirs = config["vocab_size"], config["hidden_size"]
    ids = torch.tensor(ids or [token for token in range(vocab) if token % 3 != 1])
    layer = LAYER | {"vocab_size": vocab, "hidden_size": theirs} | (layer or {})
    options = {"draft_vocab_size": len(ids), "eagle_aux_hidden_state_layer_ids": [0, 1, 2]} | (options or {})
    size, head, inner = layer["hidden_size"], layer["head_dim"], layer["intermediate_size"]
    q, kv = layer["num_attention_heads"] * head, layer["num_key_value_heads"] * head
    states = len(options["eagle_aux_hidden_state_layer_ids"] or range(3))
    shapes = {"fc": (size, states * theirs), "lm_head": (options["draft_vocab_size"] or vocab, size), "norm": (size,)}
    shapes |= {"layers.0.hidden_norm": (size,)} | ({"embed_tokens": (vocab, size)} if size != theirs else {})
    shapes |= {"input_norm": (states * theirs,)} if options.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{index}": (theirs,) for index in range(states) if options.get("fc_norm")}
    for index in range(layer["num_hidden_layers"]):
        inputs = size if index else 2 * size
        attention = {"q_proj": (q, inputs), "k_proj": (kv, inputs), "v_proj": (kv, inputs), "o_proj": (size, q)}
        attention |= {"q_norm": (head,), "k_norm": (head,)} if layer["model_type"] == "qwen3" else {}
        own = {f"self_attn.{name}": shape for name, shape in attention.items()}
        own |= {"mlp.gate_proj": (inner, size), "mlp.up_proj": (inner, size), "mlp.down_proj": (size, inner)}
        own |= {"input_layernorm": (size,), "post_attention_layernorm": (size,)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    generator, weights = torch.Generator().manual_seed(1), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        weights[f"{name}.weight"] = 1 + 0.2 * noise if len(shape) == 1 else 1.3 * noise / shape[1] ** 0.5
        if layer.get("attention_bias") and "self_attn" in name:
            weights[f"{name}.bias"] = 0.3 * torch.randn(shape[0], generator=generator)
    if options["draft_vocab_size"]:
        weights |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(vocab), ids)}
    verifier = {"name_or_path": "owner/its-target", "architectures": []}
    settings = {"speculators_model_type": "eagle3", "speculators_config": {"verifier": verifier}}
    return save(folder, settings | options | {"transformer_layer_config": layer}, weights)


def save(folder, settings, weights):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(settings))
    save_file({key: value.clone() for key, value in weights.items()}, Path(folder, "model.safetensors"))
    return str(folder)


def read(folder):
    return json.loads(Path(folder, "config.json").read_text()), load_file(Path(folder, "model.safetensors"))


def load(target, folder, *, rounded=False):
    """The target and the head, as a worker loads them."""
    config = EngineConfig(model=str(target), draft=str(folder), threads=1)
    head = open_head(config.draft)
    model = load_model(config.model, config, part=target_part(head, config))
    return model, load_head(head, config, model, rounded=rounded)


def draft_logits(target, head, tokens, known):
    """The head's logits after token `known` and each later one, when the target has computed those before it."""
    for model in (target, head):
        model.allocate(len(BLOCKS))
    for start, end in ((0, known // 2), (known // 2, known)):
        batch = Batch.pack([Span(tokens[start:end], start, BLOCKS, 0)])
        head.store(batch, target.run(batch).hidden_states)
    head.forward(Batch.pack([Span(tokens[:3], 0, BLOCKS, 0)]))
    spans = [Span(tokens[3 : known + 1], 3, BLOCKS, 1)]
    spans += [Span(tokens[at : at + 1], at, BLOCKS, 1) for at in range(known + 1, len(tokens))]
    return torch.cat([head.forward(Batch.pack([span])) for span in spans])


def hidden_states(module, tokens):
    """transformers' own, but with the last as it is before the final norm."""
    norm = next(each for name, each in module.named_modules() if name.endswith("model.norm"))
    last = []
    with torch.no_grad(), norm.register_forward_pre_hook(lambda _, args: last.append(args[0])):
        states = module(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([*states[:-1], *last]).transpose(0, 1)  # [tokens, layers + 1, size]


class Reference:
    def __init__(self, folder, module):
        """`module` is the target in transformers."""
        (self.options, self.weights), self.module = read(folder), module
        self.layer = self.options["transformer_layer_config"]
        self.embedding = self.weights.get("embed_tokens.weight", module.get_input_embeddings().weight.detach())

    def __call__(self, tokens, known):
        """What `draft_logits` must give."""
        layers = self.options["eagle_aux_hidden_state_layer_ids"]
        kept = list(hidden_states(self.module, tokens[:known])[:, layers].unbind(1))
        if self.options.get("fc_norm"):
            kept = [self.norm(each, f"fc_norm.{index}") for index, each in enumerate(kept)]
        kept = torch.cat(kept, 1)
        states = self.linear(self.norm(kept, "input_norm") if self.options.get("norm_before_fc") else kept, "fc")
        outputs = []
        for end in range(known + 1, len(tokens) + 1):
            hidden = self.decode(self.embedding[tokens[1:end]], states)[-1:]
            outputs.append(self.norm(hidden, "norm"))
            states = torch.cat([states, outputs[-1] if self.options.get("norm_output") else hidden])
        own = self.linear(torch.cat(outputs), "lm_head")
        logits = torch.full((len(own), self.layer["vocab_size"]), -torch.inf)
        logits[:, self.weights.get("t2d", slice(None))] = own
        return logits

    def decode(self, embedded, hidden):
        normed = self.norm(hidden, "layers.0.hidden_norm")
        x = torch.cat([self.norm(embedded, "layers.0.input_layernorm"), normed], 1)
        hidden = normed if self.options.get("norm_before_residual") else hidden
        for index in range(self.layer["num_hidden_layers"]):
            name = f"layers.{index}"
            hidden = hidden + self.attend(self.norm(hidden, f"{name}.input_layernorm") if index else x, index)
            x = self.norm(hidden, f"{name}.post_attention_layernorm")
            gated = silu(self.linear(x, f"{name}.mlp.gate_proj")) * self.linear(x, f"{name}.mlp.up_proj")
            hidden = hidden + self.linear(gated, f"{name}.mlp.down_proj")
        return hidden

    def attend(self, x, index):
        name, size, positions = f"layers.{index}.self_attn", self.layer["head_dim"], torch.arange(len(x))
        q, k, v = (self.linear(x, f"{name}.{each}_proj").view(len(x), -1, size).transpose(0, 1) for each in "qkv")
        if self.layer["model_type"] == "qwen3":
            q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        turn = torch.exp(1j * positions[:, None] * THETA ** (-torch.arange(0, size, 2) / size))
        q, k = (torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turn).flatten(-2) for each in (q, k))
        is_sliding = self.layer.get("layer_types", [None])[index] == "sliding_attention"
        age = positions[:, None] - positions
        visible = (age >= 0) & (age < (self.layer["sliding_window"] if is_sliding else len(x)))
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return self.linear(attended.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], EPSILON)
