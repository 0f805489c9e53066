"""Tandem beside llama-server, transformers and itself, in turns and with equal threads.

    python -m benchmarks.compare PROMPTS.jsonl LLAMA_FOLDER [--only SECTION ...] [--out docs/performance.json]

docs/performance.md says what the folder holds. Run it on a machine that does nothing else.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import tandem
from benchmarks.comparison.contenders import WARM_UP, Llama, Tandem
from benchmarks.comparison.plot import plot_ratios
from benchmarks.comparison.workloads import GREEDY, NOTICE, REWRITE, SAMPLED, STRUCTURED, asking, is_short, text_of
from tandem.cluster.cli.bench.prompts import load_prompts
from tandem.cluster.cli.bench.report import chip_name
from tandem.cluster.cli.bench.timing import Contender, Prompt, Timing, by_task, run, summarize, timed
from tandem.cluster.request_builder import conversation
from tandem.workers.checkpoint.hub import fetch
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import DEFAULT_DRAFT, DEFAULT_MODEL
from tandem.workers.models.machine import usable_cores

PROMPT_COUNT, PREFILL_TOKENS = 24, 700
_DRAFT = "-md draft-q8.gguf --spec-draft-sampling probabilistic --spec-type draft-simple"
PEER_WEIGHTS = [f"-m target-{kind}.gguf -fa {flash}" for kind in ("f16", "bf16") for flash in ("on", "off")]
PEER_DRAFTS = [
    "",
    f"{_DRAFT} --spec-draft-n-max 3",
    f"{_DRAFT} --spec-draft-n-max 3 --spec-draft-p-min 0.5",
    f"{_DRAFT} --spec-draft-n-max 7 --spec-draft-p-min 0.5",
    f"{_DRAFT} --spec-draft-n-max 7 --spec-draft-p-min 0.75",
]
SECTIONS = ("tune", "decode", "structured", "prefill", "batch", "prediction", "int8", "transformers", "load", "hops")


def decode_rate(timings: Sequence[Timing]) -> float:
    return summarize(timings).decode_rate or 0.0


def throughput(timings: Sequence[Timing]) -> float:
    return summarize(timings).throughput


def prefill_rate(timings: Sequence[Timing]) -> float:
    return sum(timing.prompt_tokens for timing in timings) / sum(t.pieces[0][0] - t.start for t in timings)


def in_turns(prompts: Sequence[Prompt], *contenders: Contender) -> list[list[Timing]]:
    """Each contender's timings. They take turns prompt by prompt, and who goes first changes."""
    timings: list[list[Timing]] = [[] for _ in contenders]
    for number, prompt in enumerate(prompts):
        for own, contender in list(zip(timings, contenders, strict=True))[:: -1 if number % 2 else 1]:
            own.append(contender(prompt))
    return timings


class Comparison:
    def __init__(self, prompts: Path, llama: Path, out: Path, stack: ExitStack) -> None:
        self.prompts = asking(load_prompts(prompts), **GREEDY)
        self.short = [prompt for prompt in self.prompts if is_short(prompt)]
        self.threads, self.folder, self.out, self.stack = usable_cores(), llama, out, stack
        self.results: dict[str, Any] = json.loads(out.read_text()) if out.exists() else {"peer": {}, "rows": {}}
        self.results |= {"chip": chip_name(), "threads": self.threads}

    @cached_property
    def ours(self) -> Tandem:
        server = self.stack.enter_context(Tandem(self.threads))
        self.results["start_seconds"] = server.start_seconds
        return server

    def llama(self, flags: str, slots: int = 1) -> Llama:
        return Llama(self.folder, self.threads, flags.split(), slots)

    def best(self, trial: str) -> str:
        return max(self.results["peer"][trial], key=self.results["peer"][trial].get)

    def against_llama(
        self, prompts: Sequence[Prompt], server: Tandem, settings: list[str]
    ) -> tuple[list[Timing], dict[str, list[Timing]]]:
        """Our timings, and those of each setting. A short trial cannot tell the best of close settings."""
        settings = list(dict.fromkeys(settings))
        with ExitStack() as stack:
            ours, *theirs = in_turns(prompts, server, *(stack.enter_context(self.llama(flags)) for flags in settings))
        return ours, dict(zip(settings, theirs, strict=True))

    def record(
        self, name: str, rate: Callable[[Sequence[Timing]], float], ours: list[Timing], against: dict[str, list[Timing]]
    ) -> None:
        """Keep a row. Where the peer ran in several settings, its best counts."""
        rates = {setting: rate(timings) for setting, timings in against.items()}
        setting = max(rates, key=rates.__getitem__)
        self.results["rows"][name] = {
            "ratio": rate(ours) / rates[setting],
            "ours": rate(ours),
            "against": rates,
            "our_summary": asdict(summarize(ours)),
            "their_summary": asdict(summarize(against[setting])),
            "decode_by_task": {
                task: [summary.decode_rate, by_task(against[setting])[task].decode_rate]
                for task, summary in by_task(ours).items()
            },
        }
        print(f"{name}: {rate(ours):.1f} against {rates[setting]:.1f} = {rate(ours) / rates[setting]:.2f}x", flush=True)
        self.save()

    def save(self) -> None:
        rounded = json.loads(json.dumps(self.results), parse_float=lambda text: round(float(text), 4))
        self.out.write_text(json.dumps(rounded, indent=1) + "\n")

    def tune(self) -> None:
        """Find llama-server's best flags, on prompts that no comparison uses."""
        peer = self.results["peer"] = {"prefill": {}, "weights": {}, "decode": {}, "sampled": {}, "int8": {}}
        for flags in PEER_WEIGHTS:
            with self.llama(flags) as llama:
                timings = [llama(Prompt("trial", conversation(NOTICE * 2), GREEDY | {"max_tokens": 12}))]
            peer["prefill"][flags], peer["weights"][flags] = prefill_rate(timings), decode_rate(timings)
        trial, best = asking(self.short[-4:], max_tokens=32), self.best("weights")
        for name, weights in (("decode", best), ("int8", re.sub(r"target-\w+", "target-q8", best))):
            for flags in (f"{weights} {draft}".strip() for draft in PEER_DRAFTS):
                with self.llama(flags) as llama:
                    peer[name][flags] = decode_rate(run(llama, trial))
        for flags in sorted(peer["decode"], key=peer["decode"].get)[-3:]:
            with self.llama(flags) as llama:
                peer["sampled"][flags] = decode_rate(run(llama, asking(trial, **SAMPLED | {"max_tokens": 32})))
        print(json.dumps(peer, indent=1), flush=True)

    def decode(self) -> None:
        """Each prompt greedy and then sampled, so that a server finds it in its cache the second time."""
        both = [each for prompt in self.prompts[:PROMPT_COUNT] for each in (prompt, *asking([prompt], **SAMPLED))]
        ours, theirs = self.against_llama(both, self.ours, [self.best("decode"), self.best("sampled")])
        for start, name in enumerate(("decode, greedy", "decode, sampled with penalties")):
            self.record(name, decode_rate, ours[start::2], {flags: own[start::2] for flags, own in theirs.items()})

    def structured(self) -> None:
        settings = [self.best("decode"), f"{self.best('weights')} {PEER_DRAFTS[3]}"]
        self.record("JSON under a schema", decode_rate, *self.against_llama(STRUCTURED, self.ours, settings))

    def prefill(self) -> None:
        tokenizer = ModelInfo.load(DEFAULT_MODEL).tokenizer
        text = tokenizer.encode(" ".join(text_of(prompt) for prompt in self.prompts if not is_short(prompt)))
        prompts = []
        for number in range(2):  # a system message of its own keeps each out of every cache
            own = tokenizer.decode(text[number * PREFILL_TOKENS :][: PREFILL_TOKENS - 18])
            turns = [{"role": "system", "content": f"{number} Be brief."}, *conversation(own)]
            prompts.append(Prompt("prefill", turns, GREEDY | {"max_tokens": 1}))
        with self.llama(flags := self.best("prefill")) as llama:
            ours, theirs = in_turns(prompts, self.ours, llama)
        self.record("prefill, 700 tokens", prefill_rate, ours, {flags: theirs})
        reply = [{"role": "assistant", "content": "Noted."}, *conversation("Now give it a title.")]
        first = list(prompts[0].input)
        cached = self.ours(Prompt("turn", [*first, *reply], prompts[0].options))
        unseen = [{"role": "system", "content": "9 Be brief."}, *first[1:], *reply]
        uncached = self.ours(Prompt("turn", unseen, prompts[0].options))
        self.record("first token on a cached prefix", prefill_rate, [cached], {"uncached": [uncached]})

    def batch(self) -> None:
        prompts, theirs = asking(self.short[16:24], min_tokens=64), {}
        with self.ours.awake():
            ours = run(self.ours.answer, prompts, 8)
        for flags in dict.fromkeys([self.best("prefill"), self.best("decode")]):
            with self.llama(flags, slots=8) as llama:
                theirs[flags] = run(llama, prompts, 8)
        self.record("8 streams", throughput, ours, theirs)

    def prediction(self) -> None:
        with self.ours.awake():
            [plain] = run(self.ours.answer, asking([REWRITE], draft_tokens=0))
            predicted = run(self.ours.answer, asking([REWRITE], prediction=NOTICE))
        self.record("rewrite with a prediction", decode_rate, predicted, {"draft_tokens 0": [plain]})

    def int8(self) -> None:
        trials = self.results["peer"]["int8"]
        with Tandem(self.threads, "--quantize", "int8") as server:
            timings = self.against_llama(self.prompts[:12], server, sorted(trials, key=trials.get)[-2:])
        self.record("decode, int8", decode_rate, *timings)

    def transformers(self) -> None:
        from tandem.cluster.cli.bench.transformers_peer import Transformers

        peer = Transformers(DEFAULT_MODEL, 40, self.threads)
        self.results["peer"]["transformers"] = peer.trials
        ours, theirs = in_turns(asking(self.short[:4], max_tokens=40), self.ours, peer)
        self.record("decode, against transformers", decode_rate, ours, {peer.name: theirs})

    def load(self) -> None:
        """Adaptive speculation against none, on cached prompts, so that only decoding is timed."""
        with tempfile.TemporaryDirectory() as folder:
            draft = _useless_draft(Path(folder))
            with Tandem(self.threads, "--model", DEFAULT_MODEL, "--draft", draft) as useless:
                self._under_load("useless draft", useless)
        self._under_load("real draft", self.ours)

    def _under_load(self, name: str, server: Tandem) -> None:
        with server.awake():
            for streams, tokens in ((1, 32), (8, 12), (32, 6)):
                prompts = [self.short[index % 4] for index in range(streams)]
                # A prompt of whole blocks and one token more is cached but for that token.
                ids = [server.client.tokenize(prompt.input) for prompt in prompts]
                options = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0.7}
                work = [Prompt("load", own[-33:], options | {"seed": seed}) for seed, own in enumerate(ids)]
                run(server.answer, asking(work[:4], max_tokens=2, min_tokens=2), 4)
                timings: dict[int | None, list[Timing]] = {None: [], 0: []}
                for length in (0, None, None, 0) * 4:  # many short turns, since a shared host's speed drifts
                    timings[length] += run(server.answer, asking(work, draft_tokens=length), streams)
                self.record(f"{streams} at once, {name}", throughput, timings[None], {"draft_tokens 0": timings[0]})

    def hops(self) -> None:
        """A fixed draft length makes both sides do the same passes."""
        with tandem.LLM(threads=self.threads) as llm, Tandem(self.threads) as server:
            timed(llm)(WARM_UP)
            ours, local = in_turns(asking(self.short[:8], draft_tokens=3), server, timed(llm))
        self.record("through gRPC and Ray", decode_rate, ours, {"in-process": local})


def _useless_draft(folder: Path) -> str:
    """The default draft's shape and cost, with random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    source = fetch(DEFAULT_DRAFT)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype="bfloat16").save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("llama", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--out", type=Path, default=Path("docs/performance.json"))
    arguments = parser.parse_args()
    with ExitStack() as stack:
        comparison = Comparison(arguments.prompts, arguments.llama, arguments.out, stack)
        for section in arguments.only:
            getattr(comparison, section)()
            comparison.save()
    plot_ratios(comparison.results, arguments.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
