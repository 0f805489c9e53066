"""A digest of a model's files, which tells whether two machines have the same model."""

import hashlib
from contextlib import suppress
from pathlib import Path

from tandem.workers.checkpoint.gguf.parts import parts_of
from tandem.workers.checkpoint.hub import WEIGHT_FILES, is_local, locate
from tandem.workers.errors import StartupError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
FOLDER_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *WEIGHT_FILES)
# Reading all of a large file would double the time to start, so one of over 32 MB is sampled at even steps.
SAMPLES, SAMPLE_BYTES = 2**11, 2**14


def fingerprint(name: str) -> str:
    """Empty unless the model's weights lie at a path on this machine. A model from the hub has its commit instead."""
    with suppress(StartupError, OSError):  # whatever loads the model reports these
        if is_local(name):
            return fingerprint_of(locate(name).path)
    return ""


def fingerprint_of(model: Path) -> str:
    digest = hashlib.sha256()
    for path in _files(model):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                file.seek(start)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return [file for pattern in FOLDER_FILES for file in sorted(path.glob(pattern))]
    return [path.with_name(part) for part in parts_of(path.name)]
