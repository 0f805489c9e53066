from hypothesis import given
from hypothesis import strategies as st

from tandem.cluster.messages import State, Ticket, Vitals
from tandem.cluster.router.affinity import prefix_hashes
from tandem.cluster.router.dispatch import Dispatcher, Seat


def seats(count, capacity=4):
    made = [Seat(f"w{index}", capacity) for index in range(count)]
    for seat in made:
        seat.state = State.READY
    return made


def ticket(name, prompt=(1,), **fields):
    return Ticket(name, b"", prompt_tokens=len(prompt), prefixes=prefix_hashes(prompt), **fields)


def place(dispatcher, workers, *tickets):
    for one in tickets:
        dispatcher.add(one)
    return {name: seat.id for name, seat in dispatcher.dispatch(workers)}


def served_order(tickets):
    dispatcher, [seat], order = Dispatcher(), seats(1, capacity=1), []
    for one in tickets:
        dispatcher.add(one)
    while placed := dispatcher.dispatch([seat]):
        order.append(placed[0][0])
        seat.release(order[-1])
    return order


def test_tickets_spread_by_load_and_wait_when_all_workers_are_full():
    dispatcher, workers = Dispatcher(), seats(2)
    placed = place(dispatcher, workers, ticket("wide", choices=3), *(ticket(f"t{index}") for index in range(6)))
    assert [seat.choices for seat in workers] == [4, 4]
    assert [one.id for one in dispatcher.waiting()] == ["t5"]
    assert placed["t0"] == placed["t1"] == placed["t2"] != placed["wide"]


def test_a_ticket_wider_than_any_worker_runs_on_an_empty_one():
    assert place(Dispatcher(), seats(1), ticket("wide", choices=9)) == {"wide": "w0"}


def test_a_worker_whose_kv_pool_is_full_gets_no_more():
    dispatcher, workers = Dispatcher(), seats(1)
    place(dispatcher, workers, ticket("a"))
    workers[0].vitals = Vitals(used_blocks=99, total_blocks=100)
    assert place(dispatcher, workers, ticket("b")) == {}


def test_a_next_turn_goes_to_its_cache_until_that_worker_is_much_busier():
    dispatcher, workers, turn = Dispatcher(), seats(2, capacity=99), tuple(range(400))
    home = place(dispatcher, workers, ticket("first", turn))["first"]
    later = [place(dispatcher, workers, ticket(f"t{i}", (*turn, i)))[f"t{i}"] for i in range(4)]
    assert later[:2] == [home, home]
    assert set(later) == {"w0", "w1"}


def test_a_short_prompt_does_not_wait_for_a_crowd_of_long_ones_nor_a_long_one_for_short_ones():
    longs, shorts = ([ticket(f"{size}-{index}", range(size)) for index in range(20)] for size in (3000, 10))
    assert served_order([*longs, shorts[0]]).index("10-0") == 1
    assert served_order([*shorts, longs[0]]).index("3000-0") == 1


def test_a_resumed_ticket_goes_first():
    assert served_order([ticket("new"), ticket("old", resumed=True)]) == ["old", "new"]


def test_a_draining_worker_takes_tickets_only_while_there_is_no_other():
    dispatcher, workers = Dispatcher(), seats(2)
    workers[0].state, workers[1].state = State.DRAINING, State.STARTING
    assert place(dispatcher, workers, ticket("a")) == {"a": "w0"}
    workers[1].state = State.READY
    assert set(place(dispatcher, workers, ticket("b"), ticket("c"), ticket("d")).values()) == {"w1"}


def test_a_worker_in_doubt_takes_no_ticket_until_it_is_heard():
    dispatcher, workers = Dispatcher(), seats(2)
    workers[0].in_doubt = True
    assert place(dispatcher, workers, ticket("suspect", alone=True), ticket("a")) == {"suspect": "w1"}
    workers[0].in_doubt = False
    assert place(dispatcher, workers) == {"a": "w0"}


def test_a_suspect_gets_a_worker_to_itself_even_when_all_are_kept_busy():
    dispatcher, workers = Dispatcher(), seats(2)
    homes = place(dispatcher, workers, ticket("a"), ticket("b"))
    assert place(dispatcher, workers, ticket("suspect", alone=True), ticket("c"), ticket("d")) == {"c": "w1", "d": "w1"}
    workers[0].release(next(name for name, home in homes.items() if home == "w0"))
    assert place(dispatcher, workers, ticket("e")) == {"suspect": "w0", "e": "w1"}


@given(st.lists(st.tuples(st.sampled_from(["add", "suspect", "end", "cancel"]), st.integers(0, 999)), max_size=60))
def test_every_ticket_runs_once_a_suspect_always_alone_and_no_worker_is_overfilled(moves):
    dispatcher, workers, started, wanted = Dispatcher(), seats(3), [], set()

    def step():
        started.extend(name for name, _ in dispatcher.dispatch(workers))
        assert sum(seat.on_trial for seat in workers) <= 1
        for seat in workers:
            assert seat.choices == sum(one.choices for one in seat.tickets.values())
            assert len(seat.tickets) <= 1 or (seat.choices <= 4 and not any(t.alone for t in seat.tickets.values()))

    for index, (move, number) in enumerate(moves):
        running = [(seat, name) for seat in workers for name in seat.tickets]
        if move in ("add", "suspect"):
            dispatcher.add(ticket(str(index), range(number), choices=1 + number % 5, alone=move == "suspect"))
            wanted.add(str(index))
        elif move == "end" and running:
            seat, name = running[number % len(running)]
            seat.release(name)
        elif move == "cancel" and (waiting := dispatcher.waiting()):
            dispatcher.discard(name := waiting[number % len(waiting)].id)
            wanted.remove(name)
        step()
    while busy := [seat for seat in workers if seat.tickets]:
        busy[0].release(next(iter(busy[0].tickets)))
        step()
    assert sorted(started) == sorted(wanted)
    assert len(dispatcher) == 0


def test_a_suspect_does_not_wait_for_a_worker_that_may_never_start():
    dispatcher, workers = Dispatcher(), [*seats(1), Seat("pending", 4)]
    place(dispatcher, workers, ticket("a"))
    assert place(dispatcher, workers, ticket("suspect", alone=True), ticket("b")) == {}
    workers[0].release("a")
    assert place(dispatcher, workers) == {"suspect": "w0"}
