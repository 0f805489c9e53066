"""A model's tokens as the processors need them: byte-exact tokenization, and llguidance's tokenizer."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from tandem.workers.checkpoint.model_info import ModelInfo

_SPECIAL = b"\xff"  # llguidance's prefix for a special token; this byte never occurs in UTF-8
_SENTINEL = "\x02"  # put before a text to absorb SentencePiece's prefix space; it merges with nothing
# llguidance's slices: token sets that a mask can allow whole, without walking the trie. JSON's, and plain words.
SLICES = [*LLTokenizer.general_slices(), "[a-z]+", "[a-zA-Z0-9]+"]


class Vocabulary:
    """Each table is built on first use. Safe to share between threads."""

    def __init__(self, model_info: ModelInfo) -> None:
        self.model_info = model_info
        self.size = model_info.vocab_size

    def encode(self, text: str) -> list[int]:
        """The tokenizer's own ids for `text` at the start of a document."""
        return self.model_info.encode(text)

    def canonical_tokens(self, text: str) -> list[int] | None:
        """The tokenizer's ids for `text` in the middle of a document, if they decode to exactly that text."""
        wanted = text.encode()
        for sentinel in ("", _SENTINEL):
            ids = self.encode(sentinel + text)
            pieces = [self.model_info.token_bytes.text(i) if i < self.size else b"" for i in ids]
            start, surplus = 0, sum(map(len, pieces)) - len(wanted)
            while sentinel and start < len(ids) and (surplus > 0 or not pieces[start]):
                surplus -= len(pieces[start])
                start += 1
            if all(pieces[start:]) and b"".join(pieces[start:]) == wanted:
                return ids[start:]
        return None

    def tokenize(self, text: str) -> list[int]:
        """Non-special tokens that decode to `text`, or to as much of its start as the vocabulary covers."""
        canonical = self.canonical_tokens(text)
        return self.tokenize_greedily(text.encode()) if canonical is None else canonical

    def tokenize_greedily(self, text: bytes) -> list[int]:
        """Tokenize by longest match, from left to right."""
        ids, rest = [], memoryview(text)
        while fitting := self.prefix_tokens(bytes(rest[: self._longest])):
            ids.append(fitting[-1])
            rest = rest[len(self._texts[fitting[-1]]) :]
        return ids

    def prefix_tokens(self, text: bytes) -> list[int]:
        """Every token that `text` starts with, the shortest first."""
        ends = range(1, min(len(text), self._longest) + 1)
        return [token_id for end in ends for token_id in self._ids_by_text.get(text[:end], ())]

    def text_of(self, ids: Iterable[int]) -> bytes:
        return b"".join([self._texts[token_id] for token_id in ids])

    def bytes_after(self, start: bytes) -> int:
        """One bit for each byte that comes next in some token that begins with `start`."""
        texts, found = self._sorted_texts, 0
        at = bisect_right(texts, start)
        while at < len(texts) and texts[at].startswith(start):
            byte = texts[at][len(start)]
            found |= 1 << byte
            at = bisect_left(texts, start + bytes([byte + 1]), at) if byte < 255 else len(texts)
        return found

    @cached_property
    def text_bits(self) -> NDArray[np.uint8]:
        """One bit per token, lowest first, set where the token adds text to an answer."""
        return np.packbits([bool(text) for text in self._texts], bitorder="little")

    @cached_property
    def white_space_bits(self) -> NDArray[np.uint8]:
        return np.packbits([bool(text) and not text.strip(b" \t\r\n") for text in self._texts], bitorder="little")

    def bits(self, token_ids: Iterable[int]) -> NDArray[np.uint8]:
        bits = bytearray((self.size + 7) // 8)
        for token_id in token_ids:
            bits[token_id >> 3] |= 1 << (token_id & 7)
        return np.frombuffer(bits, np.uint8)

    @cached_property
    def ll_tokenizer(self) -> LLTokenizer:
        self.bytes_after(b"")  # builds the tables for jump-forward now, off the step loop
        return LLTokenizer(_GrammarTokens(self), slices=SLICES)  # type: ignore[arg-type]

    @property
    def grammar_tokens(self) -> list[bytes]:
        """Each token as llguidance sees it, and then its own end token."""
        return [text or _SPECIAL + b"<%d>" % token_id for token_id, text in enumerate([*self._texts, b""])]

    @cached_property
    def _texts(self) -> list[bytes]:
        ends, token_bytes = set(self.model_info.end_token_ids), self.model_info.token_bytes
        texts = (b"" if token_id in ends else token_bytes.text(token_id) for token_id in range(self.size))
        return [b"" if text.startswith(_SPECIAL) else text for text in texts]

    @cached_property
    def _ids_by_text(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        for token_id, text in enumerate(self._texts):
            ids.setdefault(text, []).append(token_id)
        return ids

    @cached_property
    def _sorted_texts(self) -> list[bytes]:
        return sorted(self._ids_by_text)

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._texts))


class _GrammarTokens:
    """The tokenizer that is passed to llguidance.

    Built from tokenizer.json, llguidance would force the special token where a grammar asks for the text
    "<|im_end|>". This one has exactly the bytes that the detokenizer outputs. Its end token is an extra one past
    the model's last, because where an answer may end is decided per request.
    """

    is_tokenizer_wrapper = True
    bos_token_id = None
    special_token_ids = ()

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.grammar_tokens
        self.eos_token_id = vocabulary.size
        self._vocabulary = vocabulary

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text)


@lru_cache(maxsize=4)
def vocabulary_of(model_info: ModelInfo) -> Vocabulary:
    return Vocabulary(model_info)
