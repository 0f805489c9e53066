from types import SimpleNamespace

import pytest

from tandem.cluster import tasks


def test_a_paced_thread_rests_as_long_as_its_last_call_took_up_to_a_limit(monkeypatch):
    now, rests = [0.0], []

    def advance(seconds):
        now[0] += seconds

    def sleep(seconds):
        rests.append(seconds)
        advance(seconds)

    monkeypatch.setattr(tasks, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    with tasks.PacedThread("test") as thread:
        for seconds in (0.02, 5, 0):
            thread.submit(advance, seconds).result()
    assert rests == pytest.approx([0, 0.02, tasks.PacedThread.MOST_REST_SECONDS])
