"""Finds llama-server's best flags for a file, on prompts that no comparison uses."""

from collections.abc import Callable, Sequence

from benchmarks.comparison.contenders import Llama
from benchmarks.comparison.results import decode_rate, prefill_rate
from benchmarks.comparison.workloads import GREEDY, NOTICE
from tandem.cluster.cli.bench.timing import Prompt, run
from tandem.cluster.request_builder import conversation

_DRAFT = "-md draft-q8.gguf --spec-draft-sampling probabilistic --spec-type draft-simple"
NGRAMS = "--spec-default"
DRAFTS = [
    f"{_DRAFT} --spec-draft-n-max 3 --spec-draft-p-min 0.5",
    f"{_DRAFT} --spec-draft-n-max 7 --spec-draft-p-min 0.75",
    f"{_DRAFT} --spec-draft-n-max 3",
]
PREFILL = Prompt("trial", conversation(NOTICE), GREEDY | {"max_tokens": 16})

Trials = dict[str, dict[str, float]]  # for "prefill", "plain" and "decode": the rate of each set of flags


def tune(start: Callable[[str], Llama], files: Sequence[str], drafts: list[str], prompts: Sequence[Prompt]) -> Trials:
    """`files` hold the same weights. Drafts are tried on the best of them, with flash attention at its best."""
    trials: Trials = {"prefill": {}, "plain": {}, "decode": {}}
    for flags in (f"-m {file} -fa {flash}" for file in files for flash in ("on", "off")):
        with start(flags) as llama:
            timings = [llama(PREFILL)]
        trials["prefill"][flags], trials["plain"][flags] = prefill_rate(timings), decode_rate(timings)
    [plain] = best(trials, "plain")
    for flags in (plain, *(f"{plain} {draft}" for draft in drafts)):
        with start(flags) as llama:
            trials["decode"][flags] = decode_rate(run(llama, prompts))
    return trials


def best(trials: Trials, work: str, count: int = 1) -> list[str]:
    return sorted(trials[work], key=trials[work].__getitem__, reverse=True)[:count]
