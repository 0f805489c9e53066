"""From a model's name to its files on this machine. Only safetensors and GGUF weights are ever read."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tandem.workers.checkpoint.eagle import head_settings
from tandem.workers.checkpoint.gguf.parts import is_gguf, models_among, parts_of, type_of, with_type
from tandem.workers.errors import StartupError, quote

METADATA_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors"]
# Every repository has it. Downloading it makes the cache record which commit a branch stands for.
MARKER_FILES = [".gitattributes"]
HEADER_CHUNK = 2**22

_GGUF_ON_HUB = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?:/(?P<file>.+\.gguf)|:(?P<type>[\w.-]+))", re.I)


@dataclass(frozen=True)
class Files:
    path: Path  # a folder, or a GGUF file
    commit: str | None = None  # if they come from the hub
    has_weights: bool = True


def fetch(name: str, *, weights: bool = True) -> Path:
    return locate(name, weights=weights).path


def locate(name: str, revision: str | None = None, *, weights: bool = True) -> Files:
    """What the cache lacks is downloaded, with progress on standard error.

    A complete copy in the cache is used as it is: a restart neither waits for the hub nor changes the weights.
    """
    if is_local(name):
        if revision:
            raise StartupError(f"model {quote(name)} is on this machine, so it has no revision: leave that out")
        return _on_disk(name, weights)
    if match := _GGUF_ON_HUB.fullmatch(name):
        return _download_gguf(name, match, revision, weights)
    return _download_folder(name, revision, weights)


def is_local(name: str) -> bool:
    """Whether it names a path, or the GGUF file of some type in a folder, and not something on the hub."""
    return os.path.exists(os.path.expanduser(name)) or os.path.isdir(os.path.expanduser(name.rpartition(":")[0]))


def _on_disk(name: str, weights: bool) -> Files:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if fault := _fault_of(path, weights):
            raise _refusal(name, fault, _names_in(path, "*"))
        return Files(path)
    if not path.exists():
        folder, _, kind = str(path).rpartition(":")
        return Files(Path(folder, _choose(name, _names_in(Path(folder), "**/*"), kind)))
    if path.suffix in (".safetensors", ".json") or not path.is_file():
        raise StartupError(f"model {quote(name)} is neither a folder nor a GGUF file: name the model's folder")
    return Files(path)


def _fault_of(folder: Path, weights: bool) -> str | None:
    has_weights = any(folder.glob(WEIGHT_FILES[0]))
    if (folder / "adapter_config.json").is_file() and not has_weights:
        return "is a LoRA adapter, not a whole model: merge it into its base with PEFT's merge_and_unload"
    if not (folder / "config.json").is_file():
        return "has no config.json: name a transformers model or its folder"
    if weights and not has_weights:
        return "has no safetensors weights; other formats can run code: convert them"
    return None


def _refusal(name: str, fault: str, files: Sequence[str]) -> StartupError:
    if models := models_among(files):
        fault = f"holds GGUF files: name one, or add ':' and one of {_listed(models)}"
    return StartupError(f"model {quote(name)} {fault}")


def _choose(name: str, files: Sequence[str], kind: str) -> str:
    found = with_type(files, kind)
    if len(found) > 1:
        raise StartupError(f"model {quote(name)} could be {quote(found[0])} or {quote(found[1])}: name the file")
    if not found:
        raise StartupError(f"model {quote(name)} has no GGUF file of that type; it has {_listed(models_among(files))}")
    return found[0]


def _listed(models: Sequence[str]) -> str:
    return ", ".join(map(quote, sorted(set(map(type_of, models)))[:40])) or "none"


def _names_in(folder: Path, pattern: str) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.glob(pattern) if path.is_file()]


def _download_folder(name: str, revision: str | None, weights: bool) -> Files:
    from huggingface_hub import HfApi, snapshot_download

    snapshot = partial(snapshot_download, name, revision=revision, ignore_patterns=["*/*"])
    for patterns in [METADATA_FILES + WEIGHT_FILES, METADATA_FILES][: 2 - weights]:
        with suppress(OSError, ValueError):
            folder = Path(snapshot(allow_patterns=patterns, local_files_only=True))
            has_weights = patterns != METADATA_FILES
            if _has_metadata(folder) and not _fault_of(folder, has_weights):
                return Files(folder, folder.name, has_weights)
    with _asking_hub(name):
        patterns = METADATA_FILES + (WEIGHT_FILES if weights else [])
        folder = Path(snapshot(allow_patterns=patterns, revision=_commit_of_config(name, revision)))
        fault = _fault_of(folder, weights)
        if fault or not _has_metadata(folder):
            files = HfApi().list_repo_files(name, revision=folder.name)
            if fault or (models_among(files) and not any(file.endswith(".safetensors") for file in files)):
                raise _refusal(name, fault or "", files)
    return Files(folder, folder.name, weights)


def _has_metadata(folder: Path) -> bool:
    """A draft head has no tokenizer."""
    return any(folder.glob("tokenizer*")) or bool(head_settings(folder))


def _commit_of_config(name: str, revision: str | None) -> str | None:
    """The commit whose config.json is served. A mirror's API may name a newer one, of which it holds no files."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except EntryNotFoundError:  # no model that we serve: the caller says what the repository holds instead
        return revision


def _download_gguf(name: str, match: re.Match[str], revision: str | None, weights: bool) -> Files:
    """Without `weights`, a file that the cache lacks is stood in for by a copy of its header."""
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download

    repository, file, kind = match.group("repository", "file", "type")
    snapshot = partial(snapshot_download, repository, revision=revision, allow_patterns=MARKER_FILES)
    with suppress(OSError, ValueError):
        cached = Path(snapshot(allow_patterns=[], local_files_only=True))
        for folder in [cached, _headers_folder(repository, cached.name)][: 2 - weights]:
            files = _names_in(folder, "**/*")
            found = [file] if file else with_type(files, kind)
            if len(found) == 1 and set(parts_of(found[0])) <= set(files):
                return Files(folder / found[0], cached.name, folder == cached)
    with _asking_hub(name):
        folder = Path(snapshot())
        commit, files = folder.name, HfApi().list_repo_files(repository, revision=folder.name)
        parts = parts_of(file or _choose(name, files, kind))
        if missing := [part for part in parts if part not in files or ".." in part.split("/") or part[0] == "/"]:
            raise StartupError(
                f"model {quote(name)} has no file {quote(missing[0])}; it has {_listed(models_among(files))}"
            )
        for part in parts:
            (hf_hub_download if weights else _download_header)(repository, part, revision=commit)
    return Files((folder if weights else _headers_folder(repository, commit)) / parts[0], commit, weights)


def _headers_folder(repository: str, commit: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("tandem", repository, "gguf-headers") / commit


def _download_header(repository: str, file: str, revision: str) -> None:
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    from tandem.workers.checkpoint.gguf.header import holds_header

    path = _headers_folder(repository, revision) / file
    path.parent.mkdir(parents=True, exist_ok=True)
    url, timeout = hf_hub_url(repository, file, revision=revision), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as scratch,
        get_session().stream("GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=timeout) as reply,
        (start := Path(scratch, "start")).open("wb", buffering=0) as out,
    ):
        hf_raise_for_status(reply)
        for chunk in reply.iter_bytes(HEADER_CHUNK):
            out.write(chunk)
            if holds_header(start):
                break
        start.replace(path)


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the hub's client raises types of its own, of its HTTP library and of the OS
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
        raise StartupError(
            f"model {quote(name)} is not a {'file' if is_gguf(name) else 'folder'}, and the hub did not provide it "
            f"({cause}): check the name"
        ) from None
