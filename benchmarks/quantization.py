"""What quantized weights lose against bfloat16: in Tandem, and in llama.cpp on the same files.

    python -m benchmarks.quantization PROMPTS.jsonl PEER_FOLDER FILE.gguf ... [--quantize int4 ...] [--chunks 6]

llama-perplexity reads the long prompts in chunks of 256 tokens, and saves its log-probabilities for the second half of
each. Tandem reads the same tokens. The reference is Tandem with the weights as they are stored.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.comparison.workloads import is_short, text_of
from tandem.cluster.cli.bench.prompts import load_prompts
from tandem.workers.config import DEFAULT_MODEL, EngineConfig
from tandem.workers.models.base import BLOCK_SIZE, Batch, Span
from tandem.workers.models.load import load_model
from tandem.workers.models.machine import usable_cores

CHUNK, SCORED = 256, 127
RANGE = 16  # llama-perplexity saves no logit lower than this under the highest, so ours are clipped alike


def in_llama(folder: Path, file: Path, text: str, chunks: int) -> tuple[np.ndarray, torch.Tensor]:
    """The tokens of each chunk, and the log-probabilities at the scored positions."""
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "text"), Path(scratch, "logits")
        source.write_text(text)
        flags = [
            "-m",
            file,
            "-f",
            source,
            "-c",
            CHUNK,
            "--chunks",
            chunks,
            "-t",
            usable_cores(),
            "--save-all-logits",
            saved,
        ]
        subprocess.run([folder / "llama-perplexity", *map(str, flags)], check=True, capture_output=True)
        data = saved.read_bytes()
    _, vocab, count = np.frombuffer(data, np.int32, 3, offset=8)
    tokens = np.frombuffer(data, np.int32, count * CHUNK, offset=20)
    row = np.dtype([("scale", np.float32), ("lowest", np.float32), ("levels", np.uint16, (vocab + vocab % 2,))])
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes)
    logprobs = rows["levels"][:, :vocab] * rows["scale"][:, None] + rows["lowest"][:, None]
    return tokens.reshape(count, CHUNK), torch.from_numpy(logprobs)


def in_tandem(name: str, chunks: np.ndarray, quantize: str | None = None) -> torch.Tensor:
    model = load_model(name, EngineConfig(device="cpu", quantize=quantize))
    model.allocate(CHUNK // BLOCK_SIZE)
    spans = (Span(chunk[:-1].tolist(), 0, range(CHUNK // BLOCK_SIZE), SCORED) for chunk in chunks)
    logprobs = torch.cat([model.forward(Batch.pack([span])) for span in spans]).log_softmax(1)
    return logprobs.maximum(logprobs.amax(1, keepdim=True) - RANGE)


def report(name: str, exact: torch.Tensor, rounded: torch.Tensor) -> None:
    p, q = exact.log_softmax(1), rounded.log_softmax(1)
    divergence, agreement = (p.exp() * (p - q)).sum(1), (p.argmax(1) == q.argmax(1)).double().mean()
    print(f"{name:36}{divergence.mean():10.5f}{divergence.quantile(0.99):10.5f}{agreement:10.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", nargs="+", help="in the folder")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="what the files were made from")
    parser.add_argument("--quantize", nargs="+", default=["int4"])
    parser.add_argument("--chunks", type=int, default=6)
    options = parser.parse_args()
    text = "\n\n".join(text_of(prompt) for prompt in load_prompts(options.prompts) if not is_short(prompt))
    folder, exact = options.folder.resolve(), None
    print(f"{options.chunks * SCORED} tokens{'mean KL':>36}{'p99 KL':>10}{'top-1':>10}")
    for file in options.files:
        chunks, theirs = in_llama(folder, folder / file, text, options.chunks)
        exact = in_tandem(options.model, chunks) if exact is None else exact
        report(f"{file}, llama.cpp", exact, theirs)
        report(f"{file}, Tandem", exact, in_tandem(str(folder / file), chunks))
    for quantize in options.quantize:
        report(f"--quantize {quantize}", exact, in_tandem(options.model, chunks, quantize))


if __name__ == "__main__":
    main()
