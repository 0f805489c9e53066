from dataclasses import replace

import pytest

from tandem.cluster.fleet.bring_up import ROOM_SECONDS, Occasion, has_started
from tandem.cluster.messages import Identity, Overview, State, WorkerStats, WorkerView
from tandem.cluster.router.placement import make_config, place
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError

READY, LOADING, UNPLACED, REFUSED = (
    WorkerView("w", Identity(pid=pid), state, "its files differ", 0, WorkerStats())
    for state, pid in ((State.READY, 7), (State.STARTING, 7), (State.STARTING, 0), (State.REFUSED, 7))
)
LONG = ROOM_SECONDS + 1


def config(**given):
    settings = Settings(**{"workers": 2} | given)
    return make_config(settings, place(settings, [{"CPU": 4, "GPU": 2 * (settings.device == "cuda")}]), True)


CLUSTER, PRIVATE = config(address="auto"), config()


def test_a_gateway_gives_up_only_on_a_deployment_of_its_own_in_which_nothing_loads():
    def started(other, occasion):
        return has_started(Overview(workers=[other], start_failure="a bad node"), CLUSTER, occasion, 0)

    assert not started(LOADING, Occasion.CREATE) and started(READY, Occasion.CREATE)
    assert not started(UNPLACED, Occasion.JOIN)
    with pytest.raises(StartupError, match="a bad node"):
        started(UNPLACED, Occasion.CREATE)


@pytest.mark.parametrize(("where", "occasion"), [(CLUSTER, Occasion.CHANGE), (PRIVATE, Occasion.CREATE)])
def test_a_change_and_a_private_ray_wait_for_all_workers_and_end_at_any_failure(where, occasion):
    assert not has_started(Overview(), where, occasion, 0)
    assert not has_started(Overview(workers=[READY, LOADING]), where, occasion, 0)
    assert has_started(Overview(workers=[READY, READY]), where, occasion, 0)
    with pytest.raises(StartupError, match="out of memory"):
        has_started(Overview(workers=[READY, LOADING], start_failure="out of memory"), where, occasion, 0)
    with pytest.raises(StartupError, match="its files differ"):
        has_started(Overview(workers=[READY, REFUSED]), where, occasion, 0)


def test_a_replacement_waits_for_as_many_workers_as_the_load_had_called_for():
    grown = replace(config(address="auto", max_workers=4), initial_workers=3)
    assert not has_started(Overview(workers=[READY, READY, LOADING]), grown, Occasion.CHANGE, 0)
    assert has_started(Overview(workers=[READY] * 3), grown, Occasion.CHANGE, 0)


def test_a_change_does_without_the_workers_that_find_no_room_but_never_without_all():
    assert has_started(Overview(workers=[READY, UNPLACED]), CLUSTER, Occasion.CHANGE, LONG)
    assert not has_started(Overview(workers=[UNPLACED] * 2), CLUSTER, Occasion.CHANGE, LONG)  # a node may be on its way
    with pytest.raises(StartupError, match="no GPU has room"):
        has_started(Overview(workers=[UNPLACED] * 2), config(device="cuda"), Occasion.CHANGE, LONG)
