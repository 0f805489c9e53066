"""`system_fingerprint`: a digest of all that decides a seeded answer, besides its request."""

import hashlib
from typing import TYPE_CHECKING

import tandem

if TYPE_CHECKING:
    from tandem.workers.frontend.chat.chat import Chat


def system_fingerprint(chat: "Chat", arithmetic: str) -> str:
    """`arithmetic` is the engine's part, from `EngineStats`."""
    facts = tandem.__version__, arithmetic, chat.template.source, chat.format
    return "fp_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
