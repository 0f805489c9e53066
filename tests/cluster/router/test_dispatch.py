from hypothesis import given
from hypothesis import strategies as st

from tandem.cluster.messages import Attempt, State, WorkerStats
from tandem.cluster.router.affinity import prefix_hashes
from tandem.cluster.router.dispatch import Dispatcher, WorkerState


def ready_workers(count, capacity=4):
    made = [WorkerState(f"w{index}", capacity) for index in range(count)]
    for worker in made:
        worker.state = State.READY
    return made


def attempt(name, prompt=(1,), **fields):
    return Attempt(name, b"", prompt_tokens=len(prompt), prefixes=prefix_hashes(prompt), **fields)


def place(dispatcher, workers, *attempts):
    for one in attempts:
        dispatcher.add(one)
    return {name: worker.id for name, worker in dispatcher.dispatch(workers)}


def served_order(attempts):
    dispatcher, [worker], order = Dispatcher(), ready_workers(1, capacity=1), []
    for one in attempts:
        dispatcher.add(one)
    while placed := dispatcher.dispatch([worker]):
        order.append(placed[0][0])
        worker.release(order[-1])
    return order


def test_attempts_spread_by_load_and_wait_when_all_workers_are_full():
    dispatcher, workers = Dispatcher(), ready_workers(2)
    placed = place(dispatcher, workers, attempt("wide", choices=3), *(attempt(f"t{index}") for index in range(6)))
    assert [worker.choices for worker in workers] == [4, 4]
    assert [one.id for one in dispatcher.waiting()] == ["t5"]
    assert placed["t0"] == placed["t1"] == placed["t2"] != placed["wide"]


def test_an_attempt_wider_than_any_worker_runs_on_an_empty_one():
    assert place(Dispatcher(), ready_workers(1), attempt("wide", choices=9)) == {"wide": "w0"}


def test_a_worker_whose_kv_pool_is_full_gets_no_more():
    dispatcher, workers = Dispatcher(), ready_workers(1)
    place(dispatcher, workers, attempt("a"))
    workers[0].stats = WorkerStats(used_blocks=99, total_blocks=100)
    assert place(dispatcher, workers, attempt("b")) == {}


def test_a_next_turn_goes_to_its_cache_until_that_worker_is_much_busier():
    dispatcher, workers, turn = Dispatcher(), ready_workers(2, capacity=99), tuple(range(400))
    home = place(dispatcher, workers, attempt("first", turn))["first"]
    later = [place(dispatcher, workers, attempt(f"t{i}", (*turn, i)))[f"t{i}"] for i in range(4)]
    assert later[:2] == [home, home]
    assert set(later) == {"w0", "w1"}


def test_a_short_prompt_does_not_wait_for_many_long_ones_nor_a_long_one_for_short_ones():
    longs, shorts = ([attempt(f"{size}-{index}", range(size)) for index in range(20)] for size in (3000, 10))
    assert served_order([*longs, shorts[0]]).index("10-0") == 1
    assert served_order([*shorts, longs[0]]).index("3000-0") == 1


def test_a_resumed_attempt_goes_first():
    assert served_order([attempt("new"), attempt("old", resumed=True)]) == ["old", "new"]


def test_a_draining_worker_takes_attempts_only_while_there_is_no_other():
    dispatcher, workers = Dispatcher(), ready_workers(2)
    workers[0].state, workers[1].state = State.DRAINING, State.STARTING
    assert place(dispatcher, workers, attempt("a")) == {"a": "w0"}
    workers[1].state = State.READY
    assert set(place(dispatcher, workers, attempt("b"), attempt("c"), attempt("d")).values()) == {"w1"}


def test_an_unresponsive_worker_takes_no_attempt_until_it_reports():
    dispatcher, workers = Dispatcher(), ready_workers(2)
    workers[0].unresponsive = True
    assert place(dispatcher, workers, attempt("isolated", isolated=True), attempt("a")) == {"isolated": "w1"}
    workers[0].unresponsive = False
    assert place(dispatcher, workers) == {"a": "w0"}


def test_an_isolated_attempt_gets_a_worker_to_itself_even_when_all_are_kept_busy():
    dispatcher, workers = Dispatcher(), ready_workers(2)
    homes = place(dispatcher, workers, attempt("a"), attempt("b"))
    assert place(dispatcher, workers, attempt("isolated", isolated=True), attempt("c"), attempt("d")) == {
        "c": "w1",
        "d": "w1",
    }
    workers[0].release(next(name for name, home in homes.items() if home == "w0"))
    assert place(dispatcher, workers, attempt("e")) == {"isolated": "w0", "e": "w1"}


@given(st.lists(st.tuples(st.sampled_from(["add", "isolated", "end", "cancel"]), st.integers(0, 999)), max_size=60))
def test_every_attempt_runs_once_an_isolated_one_runs_alone_and_no_worker_is_overfilled(moves):
    dispatcher, workers, started, wanted = Dispatcher(), ready_workers(3), [], set()

    def step():
        started.extend(name for name, _ in dispatcher.dispatch(workers))
        assert sum(worker.is_isolating for worker in workers) <= 1
        for worker in workers:
            assert worker.choices == sum(one.choices for one in worker.attempts.values())
            assert len(worker.attempts) <= 1 or (
                worker.choices <= 4 and not any(t.isolated for t in worker.attempts.values())
            )

    for index, (move, number) in enumerate(moves):
        running = [(worker, name) for worker in workers for name in worker.attempts]
        if move in ("add", "isolated"):
            dispatcher.add(attempt(str(index), range(number), choices=1 + number % 5, isolated=move == "isolated"))
            wanted.add(str(index))
        elif move == "end" and running:
            worker, name = running[number % len(running)]
            worker.release(name)
        elif move == "cancel" and (waiting := dispatcher.waiting()):
            dispatcher.discard(name := waiting[number % len(waiting)].id)
            wanted.remove(name)
        step()
    while busy := [worker for worker in workers if worker.attempts]:
        busy[0].release(next(iter(busy[0].attempts)))
        step()
    assert sorted(started) == sorted(wanted)
    assert len(dispatcher) == 0


def test_an_isolated_attempt_does_not_wait_for_a_worker_that_may_never_start():
    dispatcher, workers = Dispatcher(), [*ready_workers(1), WorkerState("pending", 4)]
    place(dispatcher, workers, attempt("a"))
    assert place(dispatcher, workers, attempt("isolated", isolated=True), attempt("b")) == {}
    workers[0].release("a")
    assert place(dispatcher, workers) == {"isolated": "w0"}
