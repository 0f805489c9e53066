"""How text is split before byte-level BPE. A GGUF file holds only a name for that, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # to llama.cpp, only ASCII has a case
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff&&\\S]+"


def _words(number: str, letters: str = r"\p{L}", symbols: str = r"[\r\n]*") -> str:
    """The pattern of GPT-4, whose descendants differ in how they take numbers."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+{symbols}|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    """The pattern of GPT-4o, which also splits before a capital."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_NAMES = {
    PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")): "default",
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")): "falcon",
    PreTokenizer((_GPT2,)): "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling",
    PreTokenizer((_DIGIT, _GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
    PreTokenizer((_words(_THREE_DIGITS),), whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2"
    ),
    PreTokenizer((_words(_THREE_DIGITS),), whole_words=True): "glm4 glm5",
    PreTokenizer((_words(_THREE_DIGITS),)): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer((_THREE_DIGITS, _words(_DIGITS)), whole_words=True): "minicpm5",
    PreTokenizer((_words(_DIGIT),)): "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2",
    PreTokenizer((_words(_DIGIT, letters=r"\p{L}\p{M}"),)): "qwen35",
    PreTokenizer((_words(_DIGIT, symbols=""),)): "seed-coder",
    PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True): "tekken pixtral",
    PreTokenizer((_cased_words(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)): "gpt-4o llama4 kanana2 minimax-m2",
    PreTokenizer((_BLOOM,)): "bloom poro-chat gpt3-finnish",
    PreTokenizer((_BLOOM, _DIGIT)): "viking",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)): "deepseek-coder",
    PreTokenizer((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)): "deepseek-v3 hunyuan-dense",
}
PRE_TOKENIZERS = {name: pre_tokenizer for pre_tokenizer, names in _NAMES.items() for name in names.split()}
