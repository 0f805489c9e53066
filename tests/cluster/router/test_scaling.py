from dataclasses import replace

from tandem.cluster.router.placement import make_config, place
from tandem.cluster.router.scaling import Scaler
from tandem.cluster.settings import Settings

SETTINGS = Settings(workers=1, max_workers=4, max_sequences=10, scale_up_after=5, scale_down_after=60)
CONFIG = make_config(SETTINGS, place(SETTINGS, [{"CPU": 4}]), can_resume=True)


def test_a_queue_that_lasts_adds_as_many_workers_as_it_would_fill_up_to_the_maximum():
    scaler = Scaler(CONFIG)
    assert [scaler.update(now, running=10, queued=15, ready=1) for now in (0, 4, 5)] == [1, 1, 3]
    assert [scaler.update(now, running=10, queued=500, ready=1) for now in (6, 11, 99)] == [3, 4, 4]


def test_a_burst_adds_no_worker():
    scaler = Scaler(CONFIG)
    assert {scaler.update(now, running=10, queued=now % 4, ready=1) for now in range(40)} == {1}


def test_a_queue_that_waits_for_a_starting_worker_asks_for_no_other():
    scaler = Scaler(CONFIG)
    assert {scaler.update(now, running=0, queued=3, ready=0) for now in range(40)} == {1}


def test_workers_that_stay_spare_leave_down_to_what_the_load_needs():
    scaler = Scaler(CONFIG, workers=4)
    assert [scaler.update(now, running=8, queued=0, ready=4) for now in (0, 59, 60, 119, 120, 999)] == [
        4,
        4,
        3,
        3,
        2,
        2,
    ]
    assert [scaler.update(now, running=0, queued=0, ready=2) for now in (1000, 1060, 9999)] == [2, 1, 1]


def test_a_short_lull_after_a_long_quiet_takes_one_worker_and_not_all():
    scaler = Scaler(CONFIG, workers=4)
    for now in range(59):
        scaler.update(now, running=15, queued=0, ready=4)
    assert [scaler.update(now, running=0, queued=0, ready=4) for now in range(59, 66)][-1] == 3


def test_new_bounds_move_the_target_only_as_far_as_they_must():
    scaler, targets = Scaler(CONFIG, workers=3), []
    for least, most in [(1, 8), (5, 8), (1, 2)]:
        scaler.reconfigure(replace(CONFIG, placement=replace(CONFIG.placement, min_workers=least, max_workers=most)))
        targets.append(scaler.target)
    assert targets == [3, 5, 2]
