"""How many blocks the KV pool gets."""

from tandem.workers.blocks import blocks_for
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.base import BLOCK_SIZE

# Of the memory that is free once the weights are loaded. A host's is shared with the system, the
# gateway and Ray, which kills workers when it runs short.
POOL_SHARE = {"cpu": 0.5, "cuda": 0.9}


def pool_blocks(config: EngineConfig, max_context: int, block_bytes: int, free_bytes: int, device: str) -> int:
    """At least enough for one sequence of `max_context` tokens, or `StartupError`."""
    fitting = int(free_bytes * config.memory_share) // block_bytes
    if config.kv_cache_tokens:
        blocks, setting = blocks_for(config.kv_cache_tokens), "--kv-cache-tokens"
    else:
        fitting = int(fitting * (1 + POOL_SHARE[device]) / 2)
        usual = int(free_bytes * config.memory_share * POOL_SHARE[device]) // block_bytes
        least = blocks_for(max_context)
        blocks, setting = max(least, min(usual, least * config.max_sequences)), "--max-context"
    if blocks > fitting:
        raise StartupError(
            f"too little memory: a KV pool of {blocks * BLOCK_SIZE} tokens needs {blocks * block_bytes / 1e9:.1f} GB, "
            f"and {fitting * block_bytes / 1e9:.1f} GB can be spared: set {setting} to at most {fitting * BLOCK_SIZE}"
        )
    return blocks
