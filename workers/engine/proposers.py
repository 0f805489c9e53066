"""Which proposers an engine has."""

from tandem.workers.config import NO_DRAFT, EngineConfig
from tandem.workers.models.base import BLOCK_SIZE, Model
from tandem.workers.models.eagle.head import EagleHead
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.costs import DRAFT_ROWS, TARGET_ROWS, CostCurve
from tandem.workers.speculation.drafter import Drafter
from tandem.workers.speculation.planner import Planner
from tandem.workers.speculation.proposer import Proposer
from tandem.workers.speculation.proposers.draft_model import DraftModelProposer
from tandem.workers.speculation.proposers.eagle import EagleProposer
from tandem.workers.speculation.proposers.forced import ForcedTextProposer
from tandem.workers.speculation.proposers.lookup import NgramProposer, PredictionProposer
from tandem.workers.speculation.proposers.self_draft import SelfDraftProposer


def make_drafter(
    config: EngineConfig,
    target: Model,
    draft: Model | None,
    self_draft: Model | None,
    sampler: Sampler,
    scheduler: Scheduler[Sequence],
) -> Drafter:
    """This times the models, so no block of the KV cache may be in use."""
    tokens = scheduler.pool.total * BLOCK_SIZE
    target_cost = CostCurve.measure(target, TARGET_ROWS, tokens)
    free: list[Proposer] = [PredictionProposer()]
    if config.draft_source != NO_DRAFT:
        free = [ForcedTextProposer(), *free, NgramProposer()]
    models: list[Proposer] = []  # the first that pays makes the proposal
    if draft:
        cost = CostCurve.measure(draft, DRAFT_ROWS, tokens)
        proposer = EagleProposer if isinstance(draft, EagleHead) else DraftModelProposer
        models.append(proposer(draft, cost, target.vocab_size, sampler, scheduler))
    if self_draft:
        look_ahead = Drafter(
            free + models, Planner(CostCurve.measure(self_draft, TARGET_ROWS, tokens), models), scheduler
        )
        models = [SelfDraftProposer(self_draft, sampler, look_ahead), *models]
    return Drafter(free + models, Planner(target_cost, models), scheduler)
