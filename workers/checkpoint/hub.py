"""From a hub id or a folder to a local folder. Only safetensors weights are ever read."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from tandem.workers.errors import StartupError, quote

METADATA_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors"]


def fetch(name: str, *, weights: bool = True) -> Path:
    """The model's folder. What the cache lacks is downloaded, with progress on standard error."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name, weights)
    if not (folder / "config.json").is_file():
        raise StartupError(f"model {quote(name)} has no config.json: name a transformers model or its folder")
    if weights and not any(folder.glob(WEIGHT_FILES[0])):
        raise StartupError(f"model {quote(name)} has no safetensors weights; other formats can run code: convert them")
    return folder


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = METADATA_FILES + (WEIGHT_FILES if weights else [])
    snapshot = partial(snapshot_download, name, allow_patterns=patterns, ignore_patterns=["*/*"])
    # A complete copy in the cache is used as it is: a restart neither waits for the hub nor changes the weights.
    with suppress(OSError, ValueError):
        folder = Path(snapshot(local_files_only=True))
        if all(any(folder.glob(needed)) for needed in ("config.json", "tokenizer*", *WEIGHT_FILES[:weights])):
            return folder
    try:
        return Path(snapshot())
    except Exception as error:  # the hub's client raises types of its own, of its HTTP library and of the OS
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
        raise StartupError(
            f"model {quote(name)} is not a folder, and the hub did not provide it ({cause}): check the name"
        ) from None
