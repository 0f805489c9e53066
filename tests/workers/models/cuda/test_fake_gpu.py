"""The whole worker on fake CUDA tensors: devices, waits for the device, captures and memory."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from transformers import Gemma2Config, Gemma2ForCausalLM

from tandem.workers.errors import StartupError
from tandem.workers.limits import MAX_LOGPROBS
from tandem.workers.models.base import Batch, Span
from tandem.workers.models.cuda import graphs, rowwise
from tandem.workers.models.cuda.backend import CudaBackend
from tandem.workers.models.cuda.memory import CONTEXT_BYTES
from tandem.workers.models.cuda.model import CudaModel
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.transformers_model import TransformersModel
from tests.workers.harness import drive, make_engine, submit
from tests.workers.models import zoo
from tests.workers.models.cuda.fake_gpu import GPU, FakeGpu
from tests.workers.models.cuda.models import SHAPE, VOCAB, load

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

SAMPLED = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01}
PROCESSORS = {
    "logit_bias": {3: 1.0},
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "allowed_token_ids": [0, 1, 2],
    "bad_words": ["fox"],
    "min_tokens": 30,
    "processors": [{"name": "dry"}, {"name": "no_repeat_ngram", "params_json": '{"size": 2}'}],
}


@pytest.fixture
def gpu(monkeypatch, tiny_model, tiny_draft):
    monkeypatch.setattr(graphs, "SIZES", (1, 64))
    with FakeGpu().installed(monkeypatch) as gpu:
        yield gpu


def decoding(engine, *requests):
    """Take the requests past their prompts. Every token is 1, so every proposal is accepted."""
    submitted = [submit(engine, {"prompt": "red fox", "draft_tokens": 0, **fields}) for fields in requests]
    results = {job.id: result for job, result in submitted}
    while not all(result.tokens or result.error for result in results.values()):
        drive(engine, results, 1)
    return results


def waits_of_one_step(gpu, engine, *requests):
    results = decoding(engine, *requests)
    gpu.downloads, gpu.blocking_uploads = [], 0
    drive(engine, results, 1)
    for job_id, result in results.items():
        assert result.error is None
        engine.abort(job_id)
    return gpu.downloads.copy(), gpu.blocking_uploads


def test_a_step_replays_graphs_and_only_token_ids_and_logprobs_come_back(gpu, tiny_model, tiny_draft):
    engine = make_engine(tiny_model, tiny_draft, device="cuda")
    assert (engine.stats().device, engine.stats().device_memory_bytes) == ("cuda (Fake)", gpu.total)
    captures, gpu.replays = gpu.captures, 0
    mixed = [{**fields, "draft_tokens": 3} for fields in ({}, SAMPLED, {**SAMPLED, "seed": 1})]
    # Each of the draft's steps returns its tokens and their chances. Then all 4 positions are verified at once.
    assert waits_of_one_step(gpu, engine, *mixed) == ([3, 3] * 3 + [3 * 4], 0)
    assert (gpu.captures, gpu.replays) == (captures, 1 + 3 + 1)
    downloads, uploads = waits_of_one_step(gpu, engine, {"logprobs": 2}, {})
    assert (sorted(downloads), uploads) == ([1, 1, 2, MAX_LOGPROBS, MAX_LOGPROBS], 0)  # a logprob has its rank

    for fields in (PROCESSORS, {"regex": "abc[a-z]+"}):
        few, many = (waits_of_one_step(gpu, engine, {}, *[fields] * count) for count in (1, 5))
        assert len(few[0]) == len(many[0]) and few[1] >= many[1], "a built-in processor waits once for each row"
        assert max(many[0]) <= 6


@pytest.mark.parametrize("name", zoo.BEYOND_LLAMA)
def test_an_architecture_is_captured_and_never_waits_for_the_device(folder_of, monkeypatch, name):
    monkeypatch.setattr(graphs, "SIZES", (4,))
    folder = folder_of(name)
    with FakeGpu().installed(monkeypatch) as gpu:
        model = load(folder, torch.bfloat16, GPU)
        model.allocate(1)
        gpu.blocking_uploads = 0
        for rows in (3, 9):  # in a graph, and past the largest
            logits = model.forward(Batch.pack([Span([1] * rows, 0, [0], 2)]))
            assert (logits.device, logits.shape) == (GPU, (2, zoo.VOCAB))
    assert (gpu.captures, gpu.replays, gpu.downloads, gpu.blocking_uploads) == (1, 1, [], 0)


def test_a_model_in_its_own_class_runs_on_the_device(gpu, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: module)  # it cannot move fake tensors
    with torch.device("meta"):
        module = Gemma2ForCausalLM(Gemma2Config(**SHAPE, attn_implementation="eager"))
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            tensors |= {name: torch.empty(each.shape, device=GPU) for name, each in tensors.items() if each is not None}
    model = TransformersModel("tiny", module, CudaBackend(module, CudaLoader(None, GPU, torch.bfloat16)), 64)
    model.allocate(2)
    gpu.launches = 0
    logits = model.forward(Batch.pack([Span([1, 2, 3], 0, [0], 2), Span([4], 7, [1], 1)]))
    assert (logits.device, logits.dtype, logits.shape, gpu.launches) == (GPU, torch.float32, (3, VOCAB), 2 * 2)


def test_the_pool_gets_what_the_largest_step_leaves_of_the_workers_share(gpu, tiny_model, monkeypatch):
    forward, largest = CudaModel.forward, []

    def reserving(self, batch):
        largest.append(len(batch.logit_rows))
        gpu.reserved = max(gpu.reserved, 10_000 * len(batch.logit_rows))
        return forward(self, batch)

    monkeypatch.setattr(CudaModel, "forward", reserving)
    gpu.total = 4 * (CONTEXT_BYTES + 30_000_000)
    engine = make_engine(tiny_model, memory_share=0.25, kv_cache_tokens=None)
    assert (gpu.fraction, engine.scheduler.step_tokens, largest[0]) == (0.25, 1024, 1024 + 4 * 256)
    assert engine.stats().total_blocks == int(0.9 * (30_000_000 - 20_480_000)) // engine.target.block_bytes


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory")


def no_compiler(*args):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        (("gpu", "capability", (7, 5)), {}, "capability 7.5.*--device cpu"),
        (("gpu", "free", 1000), {}, "needs 0.00 GB of GPU memory"),
        (("gpu", "free", 500_000), {}, "KV cache of 4096 tokens.*--kv-cache-tokens"),
        (("gpu", "free", 10**9), {"kv_cache_dtype": "float32"}, "kv_cache_dtype works on CPU only"),
        ((torch.cuda, "is_available", bool), {}, "'cuda' is not available: torch"),
        ((rowwise, "silu_mul", no_compiler), {}, "Triton cannot run.*C compiler"),
        ((CudaModel, "__init__", out_of_memory), {}, "too little GPU memory for model"),
        ((CudaModel, "forward", out_of_memory), {}, "for a step of 2048 rows: lower --step-tokens"),
    ],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(gpu, tiny_model, monkeypatch, fault, settings, message):
    owner, name, value = fault
    monkeypatch.setattr(gpu if owner == "gpu" else owner, name, value)
    with pytest.raises(StartupError, match=message) as caught:
        make_engine(tiny_model, device="cuda", **settings)
    assert "\n" not in str(caught.value)
