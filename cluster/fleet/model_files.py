"""All that a gateway does with a model's files. Every call blocks."""

from __future__ import annotations

import hashlib
import logging
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from tandem.cluster.engine_class import DEFAULT_ENGINE, EngineCapabilities
from tandem.cluster.settings import Settings
from tandem.workers.checkpoint.fingerprint import fingerprint
from tandem.workers.checkpoint.hub import locate
from tandem.workers.config import EngineConfig

if TYPE_CHECKING:
    from tandem.workers.frontend.preprocessor import Preprocessor

log = logging.getLogger(__name__)


class ModelFiles:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # transformers imports its modules on first use, which two threads cannot do
        self._preloaded: dict[str, Preprocessor] = {}  # by engine config

    def fetch(self, settings: Settings) -> tuple[EngineCapabilities, str | None]:
        """Check the engine, and find the commit that the revision stands for on this machine.

        On a private Ray the weights are downloaded too: here, where progress shows, and not in a worker.
        """
        capabilities = EngineCapabilities.of(settings.engine)
        commit = locate(settings.model, settings.revision, weights=False).commit
        if not settings.address and settings.engine == DEFAULT_ENGINE:
            self._download(settings.engine_config().model_copy(update={"revision": commit}))
        return capabilities, commit

    def fingerprint(self, model: str) -> str:
        return fingerprint(model)

    def template_digest(self, path: str) -> str:
        """Empty if the file cannot be read, which whatever loads it reports."""
        try:
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
        except (OSError, ValueError):
            return ""

    def preload(self, config: EngineConfig) -> None:
        """Do the work of a `load` that is about to come."""
        with self._lock:
            self._preloaded[config.model_dump_json()] = _load_preprocessor(config)

    def load(self, engine: str, config: EngineConfig) -> tuple[Preprocessor, EngineCapabilities]:
        with self._lock:
            capabilities = EngineCapabilities.of(engine)
            preprocessor = self._preloaded.pop(config.model_dump_json(), None) or _load_preprocessor(config)
        log.info("chat format: %s", preprocessor.chat.describe())
        return preprocessor, capabilities

    def _download(self, config: EngineConfig) -> None:
        models = [(config.model, config.revision), *([(config.draft_model, None)] if config.draft_model else [])]
        missing = [model for model in models if not locate(*model, weights=False).has_weights]
        if not missing:
            return
        with self._lock:
            from tandem.workers.models.load import check_draft, check_model
            from tandem.workers.models.pipeline.split import stage_layers

            check_model(config.model, config.revision)
            if config.pipeline_parallel_size > 1:
                stage_layers(config)
            if config.draft_model:
                check_draft(config.draft_model)
            _load_preprocessor(config)  # a draft that does not fit is refused before gigabytes arrive, too
        for name, revision in missing:
            log.info("downloading %s", name)
            locate(name, revision)


def _load_preprocessor(config: EngineConfig) -> Preprocessor:
    from tandem.workers.frontend.preprocessor import Preprocessor

    preprocessor = Preprocessor.load(config)
    preprocessor.chat.describe()  # which loads the chat template, and reports a fault in it
    return preprocessor
