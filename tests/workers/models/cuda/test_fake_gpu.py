"""The whole worker on fake CUDA tensors: devices, waits for the device, captures and memory."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from transformers import Gemma2ForCausalLM, Qwen2MoeForCausalLM

from benchmarks.support.fake_gpu import GPU, FakeGpu
from tandem.workers.errors import StartupError
from tandem.workers.models.base import Batch, Span
from tandem.workers.models.cuda import graphs, rowwise
from tandem.workers.models.cuda.backend import CudaBackend
from tandem.workers.models.cuda.memory import CONTEXT_BYTES
from tandem.workers.models.cuda.model import CudaModel
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.transformers_model import TransformersModel
from tests.workers.harness import drive, make_engine, submit
from tests.workers.models import zoo
from tests.workers.models.cuda.models import SHAPE, VOCAB, load
from tests.workers.models.eagle.heads import write_head
from tests.workers.models.pipeline.test_split_model import start

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

SAMPLED = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01}


@pytest.fixture
def gpu(monkeypatch, tiny_model, tiny_draft):
    monkeypatch.setattr(graphs, "SIZES", (1, 64))
    with FakeGpu().installed(monkeypatch) as gpu:
        yield gpu


def test_a_step_replays_graphs_and_only_token_ids_come_back(gpu, tiny_model, tiny_draft):
    engine = make_engine(tiny_model, tiny_draft, device="cuda")
    assert (engine.stats().device, engine.stats().device_memory_bytes) == ("cuda (Fake)", gpu.total)
    asked = [{"prompt": "red fox", "draft_tokens": 3, **fields} for fields in ({}, SAMPLED, {**SAMPLED, "seed": 1})]
    results = {job.id: result for job, result in (submit(engine, fields) for fields in asked)}
    drive(engine, results, 1)
    captures, gpu.replays, gpu.downloads = gpu.captures, 0, []
    drive(engine, results, 1)
    assert (gpu.captures, gpu.replays) == (captures, 3 + 1)
    assert gpu.downloads == [3, 6, 9, 3 * 4]  # the draft's tokens so far, then those of all 4 positions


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


@pytest.mark.parametrize("stages", [1, 2])
def test_a_draft_head_and_rounded_weights_add_no_wait_and_a_stage_adds_two(gpu, tiny_model, tmp_path, stages):
    engine = start(tiny_model, stages, device="cuda", quantize="int4", draft=write_head(tmp_path, tiny_model))
    engine.drafter.proposers = engine.drafter.proposers[-1:]
    job, result = submit(engine, {"prompt": "red fox", "draft_tokens": 3, **SAMPLED})
    drive(engine, {job.id: result}, 2)
    drafted, gpu.waits, gpu.blocking_uploads = result.drafted, 0, 0
    drive(engine, {job.id: result}, 1)
    assert (result.error, result.drafted - drafted, gpu.blocking_uploads) == (None, 3, 0)
    assert gpu.waits <= 2 * stages  # the draft tokens go to the earlier stage, and its hidden states come back


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


@pytest.mark.parametrize(
    ("kind", "sizes", "launches"), [(Gemma2ForCausalLM, {}, 2), (Qwen2MoeForCausalLM, EXPERTS, 2 + 4)]
)
def test_a_model_in_its_own_class_runs_on_the_device_with_no_wait(gpu, monkeypatch, kind, sizes, launches):
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: module)  # it cannot move fake tensors
    with torch.device("meta"):
        module = kind(kind.config_class(**SHAPE | sizes, attn_implementation="eager"))
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            tensors |= {name: torch.empty(each.shape, device=GPU) for name, each in tensors.items() if each is not None}
    model = TransformersModel("tiny", module, CudaBackend(module, CudaLoader(None, GPU, torch.bfloat16)), 64)
    model.allocate(2)
    gpu.launches = gpu.waits = 0
    logits = model.forward(Batch.pack([Span([1, 2, 3], 0, [0], 2), Span([4], 7, [1], 1)]))
    assert (logits.device, logits.dtype, logits.shape) == (GPU, torch.float32, (3, VOCAB))
    assert (gpu.launches, gpu.waits) == (2 * launches, 0)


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
