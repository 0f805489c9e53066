"""What a deployment serves, and how a change makes the next plan of it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tandem.cluster.deployment_config import DeploymentConfig, Placement
from tandem.cluster.fleet.model_files import ModelFiles
from tandem.cluster.model_settings import RESIZABLE, ModelSettings, Spec
from tandem.cluster.router.placement import make_config, place
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError, quote


@dataclass(frozen=True, slots=True)
class Generation:
    """One model with one router and one set of workers. Whatever changes the workers makes a new generation."""

    name: str
    spec: Spec
    config: DeploymentConfig
    weights: str  # their fingerprint, if they lie at a path
    template: str = ""  # a digest of the file that `chat_template` names

    @property
    def id(self) -> str:
        return self.config.generation


@dataclass(frozen=True, slots=True)
class Plan:
    """Placement and a model's commit depend on the moment, so one gateway works them out and all others read them."""

    number: int  # of the change that asked for it; 0 for the one that the deployment began with
    generations: tuple[Generation, ...]

    @property
    def by_name(self) -> dict[str, Generation]:
        return {generation.name: generation for generation in self.generations}

    @property
    def ids(self) -> list[str]:
        return [generation.id for generation in self.generations]

    @property
    def specs(self) -> dict[str, Spec]:
        return {generation.name: generation.spec for generation in self.generations}


def origin_of(generation_id: str) -> tuple[str, int]:
    """The id of the deployment that a generation belongs to, and the number of the change that made it."""
    deployment_id, number, _ = generation_id.split("-")
    return deployment_id, int(number)


@dataclass(frozen=True, slots=True)
class Planner:
    """Every call blocks."""

    gateway: Settings
    deployment_id: str
    nodes: list[Mapping[str, float]]
    files: ModelFiles

    def plan(self, number: int, specs: Mapping[str, Spec], current: Plan | None, sizes: Mapping[str, int]) -> Plan:
        """`sizes` has the number of workers of each current model, which its replacement starts with too."""
        wanted = {name: self.gateway.with_model(ModelSettings.of_spec(spec)) for name, spec in specs.items()}
        generations = []
        for index, (name, settings) in enumerate(wanted.items()):
            old = current.by_name.get(name) if current else None
            with naming(name if current or len(specs) > 1 else ""):
                placement = place(settings, self.nodes, [other for other in wanted.values() if other is not settings])
                weights = self.files.fingerprint(settings.model)
                template = self.files.template_digest(settings.chat_template) if settings.chat_template else ""
                if old and _has_same_files(old, weights, template) and _keeps_workers(old, specs[name], placement):
                    generations.append(_resized(old, specs[name], settings, placement, number))
                    continue
                if old and all(old.spec[key] == specs[name][key] for key in ("model", "revision")):
                    settings = settings.model_copy(update={"revision": old.config.engine_config["revision"]})
                capabilities, commit = self.files.fetch(settings)
            config = make_config(settings.model_copy(update={"revision": commit}), placement, capabilities.can_resume)
            config = replace(
                config, generation=f"{self.deployment_id}-{number}-{index}", initial_workers=sizes.get(name, 0)
            )
            generations.append(Generation(name, specs[name], config, weights, template))
        if not self.gateway.address:
            _check_gpus([generation.config.placement for generation in generations], self.nodes[0].get("GPU", 0))
        return Plan(number, tuple(generations))


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in an error which model it is about, unless `name` is empty."""
    try:
        yield
    except StartupError as error:
        raise (StartupError(f"{name}: {error}") if name else error) from None


def _changed(old: Spec, new: Spec) -> list[str]:
    return [key for key in new if old.get(key) != new[key]]


def _has_same_files(old: Generation, weights: str, template: str) -> bool:
    """As far as this gateway can tell: it need not have the weights."""
    return all(was == now for was, now in ((old.weights, weights), (old.template, template)) if was and now)


def _keeps_workers(old: Generation, spec: Spec, placement: Placement) -> bool:
    if not RESIZABLE.issuperset(_changed(old.spec, spec)):
        return False
    # Ray reserves a cluster's cores. On a private Ray nothing does, so more workers must each have fewer threads.
    kept = old.config.placement
    grows = spec != old.spec and placement.max_workers > kept.max_workers
    return not (placement.is_private and not placement.gpus and grows and placement.threads < kept.threads)


def _resized(old: Generation, spec: Spec, settings: Settings, placement: Placement, number: int) -> Generation:
    changed, kept = _changed(old.spec, spec), old.config.placement
    if not changed:
        return old
    if "workers" in changed or "max_workers" in changed:
        kept = replace(kept, min_workers=placement.min_workers, max_workers=placement.max_workers)
        if kept.is_private:
            kept = replace(kept, memory_share=placement.memory_share)
    bounds = {key: getattr(settings, key) for key in RESIZABLE - {"workers", "max_workers"}}
    return replace(old, spec=spec, config=replace(old.config, placement=kept, serial=number, **bounds))


def _check_gpus(placements: Sequence[Placement], gpus: float) -> None:
    needed = sum(placement.gpus * placement.stages * placement.max_workers for placement in placements)
    if needed > gpus + 1e-9:
        raise StartupError(
            f"the models' workers need {needed:g} GPU(s) together, and this machine has {gpus:g}: "
            "use fewer workers, a smaller worker_gpus, or device 'cpu' for some"
        )


def describe(before: Plan, after: Plan) -> list[str]:
    """A line for each model that differs."""
    lines = []
    for new in after.generations:
        if (old := before.by_name.get(new.name)) is None:
            lines.append(f"{new.name}: added")
        elif new != old:
            changed = _changed(old.spec, new.spec)
            reasons = [f"{key} from {_shown(old.spec[key])} to {_shown(new.spec[key])}" for key in changed]
            verb = "resized" if new.id == old.id else "replaced"
            lines.append(f"{new.name}: {verb} ({', '.join(reasons) or 'its files have changed'})")
    lines += [f"{name}: removed" for name in before.by_name if name not in after.by_name]
    if (first := after.generations[0].name) != before.generations[0].name and len(after.generations) > 1:
        lines.append(f"{first}: is now the default")
    return lines


def _shown(value: object) -> str:
    return "unset" if value is None else quote(value)
