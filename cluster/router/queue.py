"""The tickets that wait for a worker."""

from collections import OrderedDict
from collections.abc import Iterator

from tandem.cluster.messages import Ticket


class Backlog:
    """Resumed tickets go first. The rest wait in lanes by prompt length, and the lanes take turns.

    So a short prompt waits for at most one longer prompt per lane, and no long one starves either.
    """

    def __init__(self) -> None:
        self._resumed: OrderedDict[str, Ticket] = OrderedDict()
        self._lanes: OrderedDict[int, OrderedDict[str, Ticket]] = OrderedDict()  # none is empty
        self._lane_of: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._resumed) + len(self._lane_of)

    def __iter__(self) -> Iterator[Ticket]:
        for lane in (self._resumed, *self._lanes.values()):
            yield from lane.values()

    def add(self, ticket: Ticket) -> None:
        if ticket.resumed:
            self._resumed[ticket.id] = ticket
        else:
            lane = self._lane_of[ticket.id] = ((ticket.prompt_tokens // 128).bit_length() + 1) // 2  # 128, 512, 2048...
            self._lanes.setdefault(lane, OrderedDict())[ticket.id] = ticket

    def first(self) -> Ticket | None:
        return next(iter(self), None)

    def take(self, ticket: Ticket) -> None:
        """Remove the first ticket, and give the next lane its turn."""
        if ticket.id in self._lane_of:
            self._lanes.move_to_end(self._lane_of[ticket.id])
        self.discard(ticket.id)

    def discard(self, ticket_id: str) -> None:
        self._resumed.pop(ticket_id, None)
        if (lane := self._lane_of.pop(ticket_id, None)) is not None:
            del self._lanes[lane][ticket_id]
            if not self._lanes[lane]:
                del self._lanes[lane]
