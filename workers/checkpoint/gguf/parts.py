"""The names of GGUF files: the parts of a split one, and the type that a name states."""

import re
from collections.abc import Iterable

_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_TYPE = re.compile(r"[-._/]((?:UD-)?(?:I?Q\d|TQ\d|BF16|FP?16|FP?32|MXFP4)\w*)$", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """From any part's name to all of them, in order."""
    if not (match := _PART.search(name)) or not int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{part + 1:05}-of-{match[2]}{match[3]}" for part in range(int(match[2]))]


def models_among(files: Iterable[str]) -> list[str]:
    """The first part of each GGUF file that is a language model."""
    names = (name for name in files if is_gguf(name) and not re.search("mmproj|imatrix", name, re.IGNORECASE))
    return sorted({parts_of(name)[0] for name in names})


def type_of(name: str) -> str:
    """Q4_K_M for "model.Q4_K_M.gguf" and "Q4_K_M/model-Q4_K_M-00001-of-00002.gguf"; or else the name."""
    match = _TYPE.search("/" + _PART.sub(r"\3", name)[: -len(".gguf")])
    return match[1].upper() if match else name


def with_type(files: Iterable[str], kind: str) -> list[str]:
    """The models of that type. A maker's prefix, as in UD-Q4_K_XL, may be left out."""
    models, kind = models_among(files), kind.upper()
    return [name for name in models if type_of(name) == kind] or [n for n in models if type_of(n) == f"UD-{kind}"]
