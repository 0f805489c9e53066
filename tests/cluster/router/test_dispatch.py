import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.cluster.messages import Attempt, State, WorkerStats
from tandem.cluster.router.affinity import prefix_hashes
from tandem.cluster.router.dispatch import MOST_OVERTAKES, Dispatcher, WorkerState, demand


def ready_workers(count, capacity=4, pool=0):
    made = [WorkerState(f"w{index}", capacity) for index in range(count)]
    for worker in made:
        worker.state = State.READY
        worker.observe(WorkerStats(total_blocks=pool // 16))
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
    workers[0].observe(WorkerStats(used_blocks=99, total_blocks=100))
    assert place(dispatcher, workers, attempt("b")) == {}


def test_a_worker_that_has_lowered_its_capacity_is_full_sooner_until_it_raises_it_again():
    dispatcher, workers = Dispatcher(), ready_workers(2)
    workers[0].observe(WorkerStats(max_sequences=1))
    workers[1].observe(WorkerStats(max_sequences=99))
    place(dispatcher, workers, *(attempt(f"t{index}") for index in range(8)))
    assert [worker.choices for worker in workers] == [1, 4]
    assert demand(workers, dispatcher.waiting(), 4) == (8, 3)
    workers[0].observe(WorkerStats(max_sequences=4))
    assert set(place(dispatcher, workers).values()) == {"w0"}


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
    dispatcher, workers, started, wanted = Dispatcher(), ready_workers(3, pool=1600), [], set()

    def step():
        started.extend(name for name, _ in dispatcher.dispatch(workers))
        assert sum(worker.is_isolating for worker in workers) <= 1
        for worker in workers:
            assert worker.choices == sum(one.choices for one in worker.attempts.values())
            assert len(worker.attempts) <= 1 or (
                worker.choices <= 4 and worker.tokens <= 1600 and not any(t.isolated for t in worker.attempts.values())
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
    assert not any(worker._footprint.tokens or worker._prefill_tokens for worker in workers)


def test_an_isolated_attempt_does_not_wait_for_a_worker_that_may_never_start():
    dispatcher, workers = Dispatcher(), [*ready_workers(1), WorkerState("pending", 4)]
    place(dispatcher, workers, attempt("a"))
    assert place(dispatcher, workers, attempt("isolated", isolated=True), attempt("b")) == {}
    workers[0].release("a")
    assert place(dispatcher, workers) == {"isolated": "w0"}


def test_long_prompts_fill_a_worker_by_their_tokens_and_their_queue_asks_for_more_workers():
    dispatcher, workers = Dispatcher(), ready_workers(2, capacity=256, pool=8192)
    placed = place(dispatcher, workers, *(attempt(f"t{index}", [index] * 5000) for index in range(200)))
    assert sorted(placed.values()) == ["w0", "w1"]
    running, queued = demand(workers, dispatcher.waiting(), 256)
    assert (round(running / 256), round(queued / 256)) == (1, 128)
    assert place(dispatcher, workers, attempt("small")).keys() == {"small"}


def test_a_prefix_that_prompts_share_is_counted_once():
    prompts = (attempt(f"t{index}", [*range(5000), index]) for index in range(50))
    assert len(place(Dispatcher(), ready_workers(1, capacity=256, pool=8192), *prompts)) == 50


def test_the_answers_so_far_count_whether_reported_or_resumed():
    dispatcher, workers = Dispatcher(), ready_workers(1, capacity=256, pool=8192)
    place(dispatcher, workers, attempt("a"))
    assert place(dispatcher, workers, attempt("resumed", output_tokens=8000)) == {}
    workers[0].observe(WorkerStats(used_blocks=6000 // 16, total_blocks=8192 // 16))
    assert len(place(dispatcher, workers, *(attempt(f"t{index}", [index] * 1000) for index in range(5)))) == 1


def test_a_worker_with_a_long_prompt_to_compute_is_passed_over_until_it_has_done_so():
    dispatcher, workers = Dispatcher(), ready_workers(2, capacity=256)
    assert place(dispatcher, workers, attempt("long", range(3000))) == {"long": "w0"}
    assert set(place(dispatcher, workers, *(attempt(f"a{index}") for index in range(8))).values()) == {"w1"}
    workers[0].mark_started("long")
    assert place(dispatcher, workers, attempt("b")) == {"b": "w0"}


def test_small_requests_run_while_a_wide_one_waits_for_the_worker_that_is_kept_for_it():
    dispatcher, workers = Dispatcher(), ready_workers(4, capacity=8)
    place(dispatcher, workers, *(attempt(worker.id) for worker in workers))
    placed = place(dispatcher, workers, attempt("wide", choices=8), *(attempt(f"t{index}") for index in range(10)))
    assert (len(placed), set(placed.values())) == (10, {"w1", "w2", "w3"})
    workers[0].release("w0")
    assert place(dispatcher, workers) == {"wide": "w0"}


@pytest.mark.parametrize("large", [{"choices": 8}, {"prompt": range(7760)}], ids=["choices", "tokens"])
def test_a_large_request_does_not_starve_behind_small_ones_that_never_stop(large):
    dispatcher, [worker] = Dispatcher(), ready_workers(1, capacity=8, pool=8192)
    place(dispatcher, [worker], attempt("first"), attempt("second"))
    dispatcher.add(attempt("large", **large))
    for index in range(MOST_OVERTAKES + 3):
        if "large" in place(dispatcher, [worker], attempt(f"t{index}")):
            break
        worker.release(next(iter(worker.attempts)))
    assert "large" in worker.attempts and index >= MOST_OVERTAKES
