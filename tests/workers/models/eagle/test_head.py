"""A head's logits at each depth, for every form that published heads have, and the heads that are refused."""

from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from tandem.workers.checkpoint.base import open_head
from tandem.workers.checkpoint.weights import Weights
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.models.load import check_draft
from tests.workers.models import zoo
from tests.workers.models.eagle import heads
from tests.workers.models.eagle.heads import VARIANTS, Reference, draft_logits, write_head

TOKENS, KNOWN = zoo.some_tokens(35), 30  # the draft crosses into a new block
EMBEDDING = "embed_tokens.weight"


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    """A family's folder, and the model in transformers."""

    @cache
    def write(name):
        folder = zoo.write_model(tmp_path_factory.mktemp("target"), *(zoo.FUSED | zoo.OTHERS)[name])
        options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        return folder, zoo.whole_model(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)

    return write


@pytest.fixture
def plain(target_of, tmp_path):
    """A target's folder, a head's config and tensors, and its logits."""
    target, module = target_of("llama with biases")
    folder = write_head(tmp_path / "plain", target)
    return target, *heads.read(folder), Reference(folder, module)(TOKENS, KNOWN)


def logits(target, folder, **options):
    return draft_logits(*heads.load(target, folder, **options), TOKENS, KNOWN)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_gives_its_logits_at_every_depth(target_of, tmp_path, variant):
    target, module = target_of("llama")
    folder = write_head(tmp_path, target, *VARIANTS[variant])
    assert_close(logits(target, folder), Reference(folder, module)(TOKENS, KNOWN))


@pytest.mark.parametrize("family", ["granite", "gpt_oss"])
def test_a_head_reads_a_target_that_scales_its_states_or_runs_through_transformers(target_of, tmp_path, family):
    target, module = target_of(family)
    folder = write_head(tmp_path, target)
    assert_close(logits(target, folder), Reference(folder, module)(TOKENS, KNOWN))


def test_a_head_may_be_narrower_than_its_target(target_of, tmp_path):
    target, module = target_of("llama")
    folder = write_head(tmp_path, target, {"target_hidden_size": zoo.SIZES["hidden_size"]}, {"hidden_size": 40})
    assert_close(logits(target, folder), Reference(folder, module)(TOKENS, KNOWN))


def test_a_rounded_head_stays_close(plain, tmp_path):
    target, *_, expected = plain
    found, known = logits(target, tmp_path / "plain", rounded=True), expected.isfinite()
    assert torch.equal(found.isfinite(), known)
    assert 0 < (found[known] - expected[known]).std() < 0.25 * expected[known].std()


def test_a_flat_config_with_a_midlayer_counts_layers_by_their_outputs(target_of, tmp_path):
    target, module = target_of("llama")
    folder = write_head(tmp_path / "nested", target, {"eagle_aux_hidden_state_layer_ids": [1, 2]})
    settings, weights = heads.read(folder)
    flat = settings["transformer_layer_config"] | {"draft_vocab_size": settings["draft_vocab_size"]}
    flat |= {"architectures": ["LlamaForCausalLM"], "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}
    heads.save(tmp_path / "flat", flat, {key.replace("layers.0", "midlayer"): each for key, each in weights.items()})
    assert_close(logits(target, tmp_path / "flat"), Reference(folder, module)(TOKENS, KNOWN))


@pytest.mark.parametrize(("named", "read"), [(None, (2, 16, 29)), ([30, 1, 32], (1, 30, 32))])
def test_which_of_32_layers_a_head_reads(plain, tmp_path, named, read):
    _, settings, *_ = plain
    folder = heads.save(tmp_path, settings | {"eagle_aux_hidden_state_layer_ids": named}, {})
    assert open_head(folder).aux_layers(AutoConfig.for_model("llama", num_hidden_layers=32)) == read


@pytest.mark.parametrize(("change", "is_shared"), [(None, True), (0.0, True), (0.05, False)])
def test_the_targets_embedding_is_shared_unless_the_heads_differs(plain, target_of, tmp_path, change, is_shared):
    target, settings, weights, _ = plain
    module = target_of("llama with biases")[1]
    if change is not None:
        weights[EMBEDDING] = module.get_input_embeddings().weight.detach().clone()
        weights[EMBEDDING][-200:] += change
    folder = heads.save(tmp_path, settings, weights)
    model, head = heads.load(target, folder)
    assert (head._decoder.architecture.embed_tokens is model.architecture.embed_tokens) == is_shared
    assert_close(draft_logits(model, head, TOKENS, KNOWN), Reference(folder, module)(TOKENS, KNOWN))


@pytest.mark.parametrize("family", ["llama", "llama with biases"])  # the first ties its head to its embedding
def test_a_head_without_an_lm_head_takes_its_rows_of_the_targets(target_of, tmp_path, family):
    target, module = target_of(family)
    settings, weights = heads.read(write_head(tmp_path, target))
    whole = heads.save(tmp_path, settings, weights | {"lm_head.weight": module.lm_head.weight[weights["t2d"]].detach()})
    del weights["lm_head.weight"]
    without = heads.save(tmp_path / "without", settings, weights)
    assert_close(logits(target, without), Reference(whole, module)(TOKENS, KNOWN))


@pytest.mark.parametrize(
    ("options", "layer", "reason"),
    [
        ({}, {"hidden_size": 48}, "another target .* hidden size of 48, and that has 64; use it with 'owner/its-t"),
        ({}, {"vocab_size": 999}, "another target .* vocabulary size of 999"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, {}, r"another target .* layers \[0, 1, 3\]"),
        ({"eagle_aux_hidden_state_layer_ids": None}, {}, r"another target .* layers \[-1, 1, 2\]"),
        ({"eagle_aux_hidden_state_layer_ids": "2,4"}, {}, "eagle_aux_hidden_state_layer_ids: .*list"),
        ({"speculators_model_type": "dflash"}, {}, "speculators_model_type: .*'dflash'"),
        ({"fc_norm": True, "norm_before_fc": True}, {}, "both norm_before_fc and fc_norm"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({}, {"model_type": "deepseek_v3"}, "its layer is 'deepseek_v3'"),
        ({}, {"hidden_act": "gelu"}, "not SiLU"),
        ({}, {"partial_rotary_factor": 0.5}, "rotary"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_before_any_weight_is_read(tiny_model, tmp_path, options, layer, reason):
    settings, _ = heads.read(write_head(tmp_path, tiny_model))
    settings["transformer_layer_config"] |= layer
    folder = heads.save(tmp_path, settings | options, {})
    with pytest.raises(StartupError, match=reason):
        check_draft(folder)
        Preprocessor.load(EngineConfig(model=tiny_model, draft=folder))


@pytest.mark.parametrize(
    ("key", "change", "reason"),
    [
        (EMBEDDING, lambda _: torch.randn(zoo.VOCAB, 72), "another target .* embeddings are unrelated"),
        ("d2t", lambda d2t: d2t + 1, "d2t does not name 141 distinct tokens below 211"),
        ("d2t", lambda d2t: d2t - torch.arange(len(d2t)).clamp_max(1) * 2, "d2t does not name"),
        ("d2t", lambda _: None, "lacks the tensor d2t"),
        ("fc.weight", lambda fc: fc[:, :144], r"fc.weight of shape \(72, 144\)"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(plain, tmp_path, key, change, reason):
    target, settings, weights, _ = plain
    changed = {name: each for name, each in (weights | {key: change(weights.get(key))}).items() if each is not None}
    with pytest.raises(StartupError, match=reason):
        heads.load(target, heads.save(tmp_path, settings, {name: each.contiguous() for name, each in changed.items()}))


def test_a_head_for_another_family_of_the_same_sizes_is_refused_unless_its_embedding_is_the_targets(plain, tmp_path):
    target, settings, weights, expected = plain

    def for_class(name, **more):
        verifier = {"speculators_config": {"verifier": {"architectures": [name]}}}
        return heads.save(tmp_path / name, settings | verifier, weights | more)

    with pytest.raises(StartupError, match=r"another target .* made for a 'Qwen3ForCausalLM', and that is a 'LlamaFor"):
        heads.load(target, for_class("Qwen3ForCausalLM"))
    copy = Weights("target", Path(target)).read(f"model.{EMBEDDING}", zoo.VOCAB, zoo.SIZES["hidden_size"])
    assert_close(logits(target, for_class("LlamaForCausalLM")), expected)
    assert_close(logits(target, for_class("Misnamed", **{EMBEDDING: copy})), expected)


def test_a_head_is_no_target(plain, tmp_path):
    with pytest.raises(StartupError, match="is a draft head, not a whole model: give it as --draft"):
        Preprocessor.load(EngineConfig(model=str(tmp_path / "plain")))
