"""EAGLE-3 heads that the `speculators` package wrote, against its own forward pass. `-s` prints each error."""

import os
import signal
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.support import plugins
from benchmarks.support.server import Server, whole
from tandem.protos import inference_pb2 as pb
from tandem.testing.tiny_model import write_tiny_model
from tandem.workers.checkpoint.hub import fetch
from tests.workers.harness import SMOL, ask, letters_model_info, make_engine
from tests.workers.models import zoo
from tests.workers.models.eagle import heads
from tests.workers.speculation import trigram
from tests.workers.speculation.test_eagle import table_engine_with_head
from tests.workers.speculation.test_exactness import CASES, END, SPACE, THRESHOLD, A, C, p_value

eagle3 = pytest.importorskip("speculators.models.eagle3")

DEPTH = 4
TOKENS = zoo.some_tokens(35)
KNOWN = len(TOKENS) - DEPTH
VARIANTS = heads.VARIANTS | {"default layers": ({"eagle_aux_hidden_state_layer_ids": None}, {})}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return str(zoo.write_model(tmp_path_factory.mktemp("target"), "llama", {"num_hidden_layers": 8}, torch.float32))


@cache
def module_of(target):
    return AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)


def written_by_the_package(folder, target, options, layer, ids=None):
    """A head as the package's training makes and saves it, with random weights in place of trained ones."""
    sizes = AutoConfig.from_pretrained(target)
    layer = heads.LAYER | {"vocab_size": sizes.vocab_size, "hidden_size": sizes.hidden_size} | layer
    options = {"norm_before_residual": False, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]} | options
    ids = torch.tensor(ids or range(0, sizes.vocab_size, 1 if "draft_vocab_size" in options else 3))
    model = eagle3.Eagle3DraftModel.from_training_args(
        AutoConfig.for_model(**layer),
        t2d=torch.isin(torch.arange(sizes.vocab_size), ids),
        d2t=ids - torch.arange(len(ids)),
        **options | {"draft_vocab_size": len(ids), "target_layer_ids": options["eagle_aux_hidden_state_layer_ids"]},
        verifier_name_or_path=target,
        ttt_steps=DEPTH,
        draft_attn_impl="eager",
    )
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "embed_tokens" not in name:
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = 1 + 0.2 * noise if weight.dim() == 1 else 1.3 * noise / weight.shape[1] ** 0.5
    model.save_pretrained(folder)
    return model.eval()


def its_own_logits(model, target):
    """At each depth after token KNOWN, over the target's vocabulary. The package also aligns tokens and states."""
    states = heads.hidden_states(module_of(target), TOKENS)
    batch = {"input_ids": torch.tensor(TOKENS), "hidden_states": states[:, model.target_layer_ids].flatten(1)}
    batch |= {"verifier_last_hidden_states": states[:, -1], "loss_mask": torch.ones(len(TOKENS))}
    batch |= {"lengths": torch.tensor([len(TOKENS)]), "position_ids": torch.arange(len(TOKENS))}
    batch = eagle3.shift_batch(batch)
    inputs = {name: batch[name][None] for name in ("hidden_states", "input_ids", "position_ids")}
    found = []
    with torch.no_grad(), model.lm_head.register_forward_hook(lambda *call: found.append(call[2][0, KNOWN - 1])):
        model(**inputs, document_ids=torch.zeros_like(inputs["input_ids"]), ttt_steps=DEPTH)
    logits = torch.full((DEPTH, model.verifier_vocab_size), -torch.inf)
    logits[:, slice(None) if model.t2d is None else model.t2d] = torch.stack(found)
    return logits


def compare(found, expected, tolerance=2e-4):
    print(f"largest error {(found - expected)[expected.isfinite()].abs().max():.1e}")
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_head_gives_the_packages_logits(target, tmp_path, variant):
    options, layer = VARIANTS[variant]
    expected = its_own_logits(written_by_the_package(tmp_path, target, options, layer), target)
    # In training a window stays where the draft began. Here, as in other servers, it moves on with each draft token.
    depths = 1 if "sliding_window" in layer else DEPTH
    compare(heads.draft_logits(*heads.load(target, tmp_path), TOKENS, KNOWN)[:depths], expected[:depths])
    compare(heads.Reference(tmp_path, module_of(target))(TOKENS, KNOWN)[:depths], expected[:depths])


def test_a_head_for_a_real_target_gives_the_packages_logits_and_changes_no_answer(tmp_path):
    target = str(fetch(SMOL))
    model = written_by_the_package(tmp_path, target, *VARIANTS["default layers"]).float()
    compare(heads.draft_logits(*heads.load(SMOL, tmp_path), TOKENS, KNOWN), its_own_logits(model, target), 2e-3)
    fields = {"prompt": "The lighthouse keeper", "max_tokens": 24, "temperature": 0.8, "seed": 1, "logprobs": 2}
    engine = make_engine(SMOL, str(tmp_path))
    plain, drafted = ask(engine, **fields, draft_tokens=0), ask(engine, **fields, draft_tokens=3)
    assert drafted.drafted > 40
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)


def test_a_flat_checkpoint_gives_the_logits_of_the_packages_conversion_of_it(target, tmp_path):
    from speculators.convert.eagle.eagle3_converter import Eagle3Converter

    settings, weights = heads.read(heads.write_head(tmp_path / "nested", target))
    flat = settings["transformer_layer_config"] | {"draft_vocab_size": settings["draft_vocab_size"]}
    renamed = {key.replace("layers.0", "midlayer"): each for key, each in weights.items()}
    heads.save(tmp_path / "flat", flat | {"torch_dtype": "float32"}, renamed)
    Eagle3Converter().convert(tmp_path / "flat", tmp_path / "converted", target, validate=False)
    config = eagle3.Eagle3SpeculatorConfig.from_pretrained(tmp_path / "converted")
    config.transformer_layer_config._attn_implementation = "eager"
    model = eagle3.Eagle3DraftModel.from_pretrained(tmp_path / "converted", config=config)
    # Neither file has an embedding. The package means to take the target's then, but transformers fills in its own.
    model.embed_tokens.load_state_dict(module_of(target).get_input_embeddings().state_dict())
    for name in ("flat", "converted"):
        compare(heads.draft_logits(*heads.load(target, tmp_path / name), TOKENS, KNOWN), its_own_logits(model, target))


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    target = str(write_tiny_model(tmp_path_factory.mktemp("letters"), tokenizer=letters_model_info("abc ").tokenizer))
    folder = str(tmp_path_factory.mktemp("head"))
    written_by_the_package(folder, target, *VARIANTS["norm_before_residual"], ids=[END, A, C, SPACE])
    return target, folder


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rule", ["rejection", "shared_noise"])
def test_answers_follow_the_exact_distribution(letters, case, rule):
    assert p_value(table_engine_with_head(*letters), case, seeded=rule == "shared_noise") > THRESHOLD


@pytest.mark.parametrize("stages", [1, 2])
def test_a_served_head_is_accepted_before_and_after_its_worker_is_killed(tmp_path, stages):
    target, head = trigram.write_pair(tmp_path)
    flags = ("--workers", 2, "--threads", 1, "--kv-cache-tokens", 512, "--pipeline-parallel-size", stages)
    fields = {"prompt": "abcdef", "max_tokens": 100, "temperature": 1, "seed": 1, "draft_tokens": DEPTH}
    fields |= {"allowed_token_ids": trigram.IDS}
    slowly = [pb.Processor(name="faulty", params_json='{"seconds": 0.01}')]
    with Server("--model", target, "--draft", head, *flags, *plugins.FLAGS) as server:
        pids = {worker.worker_id: worker.pid for worker in server.ready_workers(2)}
        call = server.stub.GenerateStream(pb.GenerateRequest(**fields, processors=slowly))
        before = [next(call) for _ in range(3)]
        os.kill(pids[before[0].worker_id], signal.SIGKILL)
        answer = whole([*before, *call])
        plain = server.stub.Generate(pb.GenerateRequest(**fields | {"draft_tokens": 0}))
    assert list(answer.choices[0].token_ids) == list(plain.choices[0].token_ids)
    assert answer.usage.migrations == 1
    assert answer.usage.accepted_tokens > 55
