"""How often each running sequence has each token, kept on the device. A step uploads only the tokens that are new."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tandem.workers.processors.history import History, View
from tandem.workers.transfer import upload


@dataclass(slots=True)
class _Slot:
    index: int
    read: int = 0  # tokens of the history that it has counted; 0 while it holds another's


class TokenCounts:
    """A slot for each sequence that may run at once. A new sequence takes the one that was used least recently."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        # Twice the token's count in the output, plus 1 if it is in the prompt.
        self.table = torch.zeros((slots, vocab_size), dtype=torch.int32, device=device)
        self.no_tokens = torch.zeros(1, dtype=torch.int64, device=device)  # for a kernel, when none is pending
        self._slots: OrderedDict[History, _Slot] = OrderedDict()
        self._capacity, self._width, self._device = slots, vocab_size, device

    def update(self, views: Sequence[View]) -> list[int]:
        """Count each one's committed tokens, and return its slot."""
        committed = {view.history: view.committed for view in views}
        slots = self._slots
        for history in committed.keys() & slots.keys():
            slots.move_to_end(history)
        fresh, prompts, outputs = [], [], list[int]()
        for history, length in committed.items():
            slot = slots.get(history) or self._take(history)
            start, offset = slot.read, slot.index * self._width
            if not 0 < start <= length:
                start = len(history.prompt)
                fresh.append(slot.index)
                prompts.append(np.unique(np.array(history.prompt, np.int64)) + offset)
            for token in history.ids[start:length]:
                outputs.append(token + offset)
        if fresh:
            self.table.index_fill_(0, upload(fresh, self._device), 0)
        if fresh or outputs:
            cells = np.concatenate([*prompts, np.array(outputs, np.int64)])
            amounts = np.repeat(np.array([1, 2], np.int32), [len(cells) - len(outputs), len(outputs)])
            self.table.view(-1).index_add_(0, upload(cells, self._device), upload(amounts, self._device))
        for history, length in committed.items():  # only now: memory may have run out above
            slots[history].read = length
        return [slots[view.history].index for view in views]

    def _take(self, history: History) -> _Slot:
        index = len(self._slots) if len(self._slots) < self._capacity else self._slots.popitem(last=False)[1].index
        slot = self._slots[history] = _Slot(index)
        return slot
