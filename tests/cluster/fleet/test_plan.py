from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.cluster.fleet.model_files import ModelFiles
from tandem.cluster.fleet.plan import Planner, describe
from tandem.cluster.model_settings import RESIZABLE, FleetSettings
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError


class Files(ModelFiles):
    """A hub whose main branch moves at every look, and a disk."""

    def __init__(self):
        self.looks, self.weights = 0, "first"

    def fetch(self, settings):
        self.looks += 1
        return SimpleNamespace(can_resume=True), settings.revision or f"commit{self.looks}"

    def fingerprint(self, model):
        return self.weights


class History:
    def __init__(self, address=None, **resources):
        self.files, self.plan, self.lines = Files(), None, []
        self.planner = Planner(Settings(address=address), "id", [{"CPU": 8} | resources], self.files)

    def then(self, sizes=None, **models):
        specs = FleetSettings(models={name: {"model": f"hub/{name}"} | own for name, own in models.items()}).specs()
        before, self.plan = (
            self.plan,
            self.planner.plan(self.plan.number + 1 if self.plan else 0, specs, self.plan, sizes or {}),
        )
        self.lines = describe(before, self.plan) if before else []
        return {name: generation.config for name, generation in self.plan.by_name.items()}


def test_a_change_touches_only_the_models_that_differ_and_says_how():
    history = History("auto")
    before = history.then(a={}, b={}, c={}, d={})
    after = history.then(b={"quantize": "int8"}, a={}, c={"workers": 2}, e={}, sizes={"b": 3})
    assert history.lines == [
        "b: replaced (quantize from unset to 'int8')",
        "c: resized (workers from unset to 2)",
        "e: added",
        "d: removed",
        "b: is now the default",
    ]
    assert after["a"] == before["a"]
    assert (after["c"].placement.min_workers, after["c"].placement.threads, after["c"].serial) == (2, 2, 1)
    assert after["b"].initial_workers == 3


def test_a_model_keeps_its_commit_until_its_revision_or_its_id_changes():
    history = History("auto")
    steps = {}, {"max_context": 99}, {"revision": "v2"}, {"model": "hub/other"}
    commits = [history.then(a=own)["a"].engine_config["revision"] for own in steps]
    assert commits == ["commit1", "commit1", "v2", "commit4"]


def test_new_weights_at_the_same_path_replace_the_model():
    history = History()
    history.then(a={})
    history.files.weights = "second"
    history.then(a={})
    assert history.lines == ["a: replaced (its files have changed)"]


def test_a_chat_template_is_found_from_any_folder_and_an_edit_of_it_replaces_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history, template = History(), tmp_path / "chat.jinja"
    template.write_text("{{ messages }}")
    assert history.then(a={"chat_template": "chat.jinja"})["a"].engine_config["chat_template"] == str(template)
    history.then(a={"chat_template": "chat.jinja"})
    assert history.lines == []
    template.write_text("{{ messages }}!")
    history.then(a={"chat_template": "chat.jinja"})
    assert history.lines == ["a: replaced (its files have changed)"]


def test_on_one_machine_the_models_share_the_cores_and_more_workers_than_cores_get_a_thread_each():
    def threads(**models):
        return [config.placement.threads for config in History().then(**models).values()]

    assert threads(a={}, b={"workers": 3}) == [2, 2]
    assert threads(a={"workers": 9}, b={"workers": 9}) == [1, 1]


def test_on_one_machine_workers_are_kept_unless_each_must_give_up_threads():
    history = History()
    history.then(a={}, b={"threads": 2})
    history.then(a={"workers": 3}, b={"threads": 2, "workers": 2})
    assert [line.split()[1] for line in history.lines] == ["replaced", "resized"]
    history.then(a={"workers": 1}, b={"threads": 2, "workers": 2})
    assert history.lines == ["a: resized (workers from 3 to 1)"]


def test_the_models_of_one_machine_must_fit_its_gpus_together():
    assert [each.placement.max_workers for each in History(GPU=2).then(a={}, b={}).values()] == [1, 1]
    with pytest.raises(StartupError, match=r"need 3 GPU\(s\) together, and this machine has 2"):
        History(GPU=2).then(a={"workers": 2}, b={})


SETTINGS = st.fixed_dictionaries(
    {}, optional={"workers": st.integers(1, 3), "max_queue": st.integers(0, 1), "max_context": st.integers(8, 9)}
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), SETTINGS, min_size=1), min_size=2, max_size=5))
def test_a_generation_lasts_exactly_as_long_as_its_workers_settings_and_never_comes_back(steps):
    history, ended, last = History("auto"), set(), {}
    for models in steps:
        configs = history.then(**models)
        now = {
            name: (configs[name].generation, {key: own[key] for key in own.keys() - RESIZABLE})
            for name, own in models.items()
        }
        for name, own in models.items():
            assert (configs[name].placement.min_workers, configs[name].max_queue) == (
                own.get("workers", 1),
                own.get("max_queue", 1024),
            )
            if name in last:
                assert (now[name][0] == last[name][0]) == (now[name][1] == last[name][1])
        assert len(set(history.plan.ids) - ended) == len(models)
        ended |= {generation for generation, _ in last.values()} - set(history.plan.ids)
        last = now
