"""Times whichever Tandem is first on the path, this one or release 6d607c2, and prints a line of JSON for each case."""

import gc
import json
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from pytest import MonkeyPatch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig

from benchmarks.host.stub import StubGpu
from benchmarks.support.fake_gpu import TENSORS
from tandem.workers.config import EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.protocol import Failed, Progress
from tandem.workers.request import Request

IS_RELEASE = find_spec("tandem.workers.intake") is not None
VOCAB, PROMPT, OUTPUT, CONTEXT, ACCEPTANCE = 128256, 256, 256, 2048, 0.7
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
SHAPES = {"target": (4096, 14336, 32, 128), "draft": (2048, 8192, 16, 64)}
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.5, "ignore_eos": True}


class Script:
    """What the models draw: for each stream a text with the frequencies of words, and the draft's version of it."""

    def __init__(self, streams, tokens):
        random, weights = np.random.default_rng(0), 1 / np.arange(3, tokens - 97)
        text, other = 100 + random.choice(len(weights), (2, streams, CONTEXT), p=weights / weights.sum())
        text[:, 0] = range(streams)  # names the stream
        self.texts = {"target": text, "draft": np.where(random.random(text.shape) < ACCEPTANCE, text, other)}
        self.model = "target"  # that ran last

    def tokens(self, rows):
        if IS_RELEASE:
            places = [(row.slot.sequence.tokens[0], row.slot.length + row.depth) for row in rows]
        else:
            pairs = zip(rows.owners, rows.aheads, strict=True)
            places = [(rows.lasts[i].history.history.ids[0], PROMPT + rows.position(i, ahead)) for i, ahead in pairs]
        return self.texts[self.model][tuple(np.transpose(places))].tolist()


def write_model(folder, shape, tokenizer):
    """Its weights are only named. They are made on the stub as they are read."""
    sizes = dict(zip(SIZES, shape, strict=True)) | {"num_attention_heads": 32, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=VOCAB, max_position_embeddings=CONTEXT, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    names = ("model.embed_tokens.weight", "lm_head.weight")
    save_file({name: torch.zeros(1, dtype=torch.bfloat16) for name in names}, folder / "model.safetensors")
    return str(folder)


def start_engine(gpu, patch, script, folders):
    def read(self, key, *shape):
        with TENSORS:
            return torch.empty(shape, dtype=torch.bfloat16)

    weights = import_module(f"tandem.workers.{'models' if IS_RELEASE else 'checkpoint'}.weights").Weights
    for name in ("read", "read_weight"):
        patch.setattr(weights, name, read, raising=False)
    patch.setattr(time, "perf_counter", gpu.now)
    if not IS_RELEASE:  # or the stub's own time counts against each request's share of a step
        patch.setattr("tandem.workers.processors.chain.clock", gpu.now)
    module, names = sys.modules[SpeculativeEngine.__module__], {folder: name for name, folder in folders.items()}
    load = module.load_model
    patch.setattr(
        module, "load_model", lambda path, *more, **named: timed(gpu, script, names[path], load(path, *more, **named))
    )
    engine, settings = SpeculativeEngine(), {"device": "cuda", "kv_cache_tokens": 2**18, "step_tokens": 2**15}
    engine.setup(EngineConfig(model=folders["target"], draft=folders["draft"], **settings))
    draw = engine.verifier.sampler.draw

    def scripted(rows, logits):
        with gpu.off_the_clock():
            gpu.drawn = gpu.drawn[-8192:] + script.tokens(rows)
        return draw(rows, logits)

    engine.verifier.sampler.draw = scripted
    gc.collect()
    gc.freeze()  # as a worker does now, so that no release is charged for its pauses
    return engine


def timed(gpu, script, name, model):
    width, inner, layers, head = SHAPES[name]
    parameters, forward = layers * width * (3 * inner + 80 * head) + VOCAB * width, model.forward

    def timed_forward(batch):
        with gpu.off_the_clock():
            script.model, keys = name, int(batch.positions[batch.starts[1:] - 1].sum())
        with gpu.running_pass(2 * parameters + keys * layers * 32 * head, 2 * parameters * len(batch.token_ids)):
            return forward(batch)

    model.forward = timed_forward
    return model


def run_case(engine, gpu, script, streams, draft_tokens, steps):
    prepare, jobs = (engine.intake if IS_RELEASE else engine.preprocessor).prepare, []
    for text in script.texts["target"][:streams].tolist():
        job = prepare(Request.parse({"prompt_token_ids": text[:PROMPT], "draft_tokens": draft_tokens, **SAMPLING}))
        jobs.append(job.id)
        engine.add(replace(job, progress=(Progress(tuple(text[PROMPT : PROMPT + OUTPUT])),)))

    def step():
        outputs = engine.step()
        with gpu.off_the_clock():
            for output in outputs:
                if isinstance(output, Failed):
                    raise output.error
            return outputs, sum(len(output.token_ids) for output in outputs)

    waiting = set(jobs)
    while waiting:
        waiting -= {output.job_id for output in step()[0]}
    for _ in range(3 if draft_tokens is not None else 40):  # the draft catches up, and the planner learns
        step()
    samples, tokens = [], 0
    for _ in range(steps + 1):
        samples.append((gpu.python_seconds, gpu.launch_seconds, gpu.queued, gpu.waits, gpu.busy, gpu.now()))
        tokens += step()[1] * (len(samples) <= steps)
    for job_id in jobs:
        engine.abort(job_id)
    python, launching, launches, waits, busy, seconds = np.diff(samples, axis=0).T
    return {
        "python_ms": 1000 * median(python),
        "launches": median(launches),
        "host_ms": 1000 * median(python + launching),
        "waits": max(waits),
        "device_ms": 1000 * mean(busy),
        "busy": sum(busy) / sum(seconds),
        "tokens_per_second": tokens / sum(seconds),
    }


def main(cases, steps, tokenizer):
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    script = Script(max(streams for streams, _ in cases), len(tokenizer))
    with tempfile.TemporaryDirectory() as root, MonkeyPatch.context() as patch:
        folders = {name: write_model(Path(root, name), shape, tokenizer) for name, shape in SHAPES.items()}
        with StubGpu().installed(patch) as gpu:
            engine = start_engine(gpu, patch, script, folders)
            for streams, draft_tokens in cases:
                print(json.dumps(run_case(engine, gpu, script, streams, draft_tokens, steps)), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
