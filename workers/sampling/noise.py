"""The keys of sampling noise. Changing anything here changes every seeded answer.

A row's key and a token id give u, SplitMix64's output number `token + 1` from that key, whose top
52 bits are centred in (0, 1). The token's Gumbel noise is -log(-log(1 - u)).
"""

GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = 2**64 - 1


def shared_key(seed: int, choice: int, position: int) -> int:
    """The key that draft and target both use for one position of a seeded answer."""
    return next_key(choice_key(seed, choice), position)


def choice_key(seed: int, choice: int) -> int:
    return next_key(next_key(0, seed), choice)


def next_key(key: int, part: int) -> int:
    key = (key + (part + 1) * GOLDEN) & _WORD
    key = (key ^ key >> 30) * MIX_1 & _WORD
    key = (key ^ key >> 27) * MIX_2 & _WORD
    return key ^ key >> 31
