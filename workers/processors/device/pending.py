"""Tokens that a device has drawn and the host has not read. In a list of token ids, -1 - i stands for the i-th."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tandem.workers.transfer import Download, Moment


class Pending:
    def __init__(self, count: int, device: torch.device) -> None:
        self.tokens = torch.empty(count, dtype=torch.int64, device=device)  # -1 where no token could be drawn
        self._drawn = 0
        self._download: Download | None = None
        self._read: list[int] = []

    def extend(self, tokens: Tensor) -> Moment:
        """Add the next ones, and start their way to the host. Returns when they will be there."""
        start, self._drawn = self._drawn, self._drawn + tokens.shape[0]
        self.tokens[start : self._drawn].copy_(tokens)
        self._download = Download(self.tokens[: self._drawn])
        return self._download.done

    def read(self) -> list[int]:
        """All that are drawn so far. It waits for the last of them, and for nothing that was queued later."""
        if self._download:
            self._read, self._download = self._download.read().tolist(), None
        return self._read


class Unread(Sequence[int]):
    """Draft tokens, some of them pending. Their number is known, and whoever looks at one waits for the device."""

    def __init__(self, ids: Sequence[int], pending: Pending) -> None:
        self._ids, self._pending = ids, pending

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[int]:
        drawn = self._pending.read()
        return (token if token >= 0 else max(0, drawn[~token]) for token in self._ids)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]
