"""A GGUF file's vocabulary as a tokenizer that gives the ids that llama.cpp gives."""

from typing import Annotated, Any, Self

from gguf import TokenType
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tandem.workers.checkpoint.gguf.header import Damaged, Unsupported
from tandem.workers.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase
from tandem.workers.errors import explain, quote

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPACE = "\u2581"
MAX_TOKEN_LENGTH = 2**12
SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file has room for one end token of each kind, so llama.cpp knows the others by name.
END_NAMES = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "</s>", "<EOT>", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"),
}


class StoredVocabulary(BaseModel):
    """The keys that start with PREFIX."""

    model_config = ConfigDict(strict=True)

    model: str
    pre: str = "default"
    tokens: list[Annotated[str, Field(max_length=MAX_TOKEN_LENGTH)]] = Field(min_length=1, fail_fast=True)
    token_type: list[int] = Field([], fail_fast=True)
    scores: list[float] = Field([], fail_fast=True)
    merges: list[str] = Field([], fail_fast=True)
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool = True
    normalizer_nfc: bool = Field(False, alias="normalizer.nfc")

    @classmethod
    def read(cls, metadata: dict[str, Any]) -> Self:
        own = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
        if own.get("model") == "llama":
            own = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | own
        elif own.get("model") != "gpt2":
            raise Unsupported(f"its tokenizer is {quote(own.get('model'))}, and not 'gpt2' or 'llama'")
        try:
            self = cls.model_validate(own)
        except ValidationError as error:
            raise Damaged(explain(error, PREFIX[:-1])) from None
        if self.model == "gpt2" and self.pre not in PRE_TOKENIZERS:
            raise Unsupported(f"its pre-tokenizer {quote(self.pre)} is unknown, so its text cannot be split rightly")
        self.token_type = self.token_type or [TokenType.NORMAL] * len(self.tokens)
        for name in ("token_type", "scores")[: 1 + (self.model == "llama")]:
            if (count := len(getattr(self, name))) != len(self.tokens):
                raise Damaged(f"it has {len(self.tokens)} tokens, and {PREFIX}{name} has {count} values")
        return self

    def name_of(self, token_id: int | None) -> str | None:
        return self.tokens[token_id] if token_id is not None and 0 <= token_id < len(self.tokens) else None

    def end_token_ids(self) -> list[int]:
        named = (i for i, name in enumerate(self.tokens) if name in END_NAMES)
        marked = [i for i in named if self.token_type[i] in (TokenType.CONTROL, TokenType.USER_DEFINED)]
        stated = (self.eos_token_id, self.eot_token_id, self.eom_token_id)
        return list(dict.fromkeys([*(i for i in stated if i is not None and self.name_of(i)), *marked]))


def build_tokenizer(vocabulary: StoredVocabulary, metadata: dict[str, Any]) -> PreTrainedTokenizerBase:
    from transformers import PreTrainedTokenizerFast

    ids, ends = _ids(vocabulary), vocabulary.end_token_ids()
    backend = _sentencepiece(vocabulary, ids) if vocabulary.model == "llama" else _byte_level(vocabulary, ids)
    kinds = ((name, TokenType.CONTROL if i in ends else vocabulary.token_type[i]) for name, i in ids.items())
    added = [(name, kind in SPECIAL) for name, kind in kinds if kind in (*SPECIAL, TokenType.USER_DEFINED)]
    backend.add_tokens([AddedToken(name, special=special, normalized=False) for name, special in added])
    adds_bos, bos = vocabulary.add_bos_token, vocabulary.name_of(vocabulary.bos_token_id) or None
    if adds_bos is None:
        adds_bos = vocabulary.model == "llama" or PRE_TOKENIZERS[vocabulary.pre].adds_bos
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=vocabulary.name_of(vocabulary.eos_token_id) or None,
        add_bos_token=adds_bos and bool(bos),
        chat_template=_chat_template(metadata, bos if adds_bos else None),
    )


def _ids(vocabulary: StoredVocabulary) -> dict[str, int]:
    """Without the unused tokens at the end, which only pad the vocabulary to the embedding's size."""
    count = len(vocabulary.tokens)
    while count > 1 and vocabulary.token_type[count - 1] == TokenType.UNUSED:
        count -= 1
    names = [name or f"[EMPTY_{index}]" for index, name in enumerate(vocabulary.tokens[:count])]
    ids = {name: index for index, name in enumerate(names)}
    if len(ids) < count:
        raise Damaged(f"it has the token {quote(next(n for i, n in enumerate(names) if ids[n] != i))} twice")
    return ids


def _byte_level(vocabulary: StoredVocabulary, ids: dict[str, int]) -> Tokenizer:
    if not vocabulary.merges:
        raise Damaged(f"it lacks {PREFIX}merges")
    pairs = (merge.partition(" ") for merge in vocabulary.merges)
    merges = [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]
    splitting = PRE_TOKENIZERS[vocabulary.pre]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    if vocabulary.normalizer_nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: StoredVocabulary, ids: dict[str, int]) -> Tokenizer:
    unknown = vocabulary.name_of(vocabulary.unknown_token_id)
    unknown = unknown if unknown in ids else None
    backend = Tokenizer(models.BPE(ids, _merges_by_score(vocabulary, ids), unk_token=unknown, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if vocabulary.add_space_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix else steps)
    return backend


def _merges_by_score(vocabulary: StoredVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score, and of equals the leftmost.

    Equal scores are those of runs of spaces, where the leftmost pair is the one with the longest first part.
    """
    normal = {name: i for name, i in ids.items() if vocabulary.token_type[i] == TokenType.NORMAL}
    scores = vocabulary.scores
    if len({scores[i] for i in normal.values()}) == 1:  # converted from a tokenizer.json, whose ids are in that order
        scores = [-index for index in range(len(scores))]
    merges = [
        (-scores[index], -cut, name[:cut], name[cut:])
        for name, index in normal.items()
        for cut in range(1, len(name))
        if name[:cut] in ids and name[cut:] in ids
    ]
    merges.sort(key=lambda merge: merge[:2])
    return [merge[2:] for merge in merges]


def _chat_template(metadata: dict[str, Any], bos: str | None) -> str | dict[str, str] | None:
    """Like transformers, a file can have further templates by name, such as one for tools.

    llama.cpp starts every prompt with `bos`, so a template that does not write it gets it in front.
    """
    keys = {key: key[len(TEMPLATE) + 1 :] or "default" for key in metadata if f"{key}.".startswith(f"{TEMPLATE}.")}
    if wrong := [key for key in keys if not isinstance(metadata[key], str)]:
        raise Damaged(f"its {quote(wrong[0])} is not text")
    templates = {name: metadata[key] for key, name in keys.items()}
    for name, template in templates.items():
        if bos and template and bos not in template and "bos_token" not in template:
            templates[name] = "{{ bos_token }}" + template
    return templates if len(templates) > 1 else next(iter(templates.values()), None)
