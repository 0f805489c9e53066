"""Tandem beside llama-server, OpenVINO, transformers and itself, in turns and with equal threads.

    python -m benchmarks.compare PROMPTS.jsonl PEER_FOLDER [--short] [--only SECTION ...] [--out docs/performance.json]

docs/performance.md says what the folder holds. Run it on a machine that does nothing else.
"""

import argparse
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tandem
from benchmarks.comparison.contenders import WARM_UP, Llama, OpenVino, Tandem
from benchmarks.comparison.plot import plot_ratios
from benchmarks.comparison.results import Results, decode_rate, in_turns, prefill_rate, throughput
from benchmarks.comparison.tuning import DRAFTS, NGRAMS, Trials, best, tune
from benchmarks.comparison.workloads import GREEDY, NOTICE, REWRITE, SAMPLED, STRUCTURED, asking, is_short, text_of
from tandem.cluster.cli.bench.prompts import load_prompts
from tandem.cluster.cli.bench.timing import Contender, Prompt, Timing, run, timed
from tandem.cluster.request_builder import conversation
from tandem.workers.checkpoint.hub import fetch
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import DEFAULT_DRAFT, DEFAULT_MODEL
from tandem.workers.models.machine import usable_cores

FILES = {  # the peer's, of which each list holds one set of weights
    "Q4_K_M": ["target-q4_k_m.gguf"],
    "Q4_0": ["target-q4_0.gguf"],
    "16 bits": ["target-f16.gguf", "target-bf16.gguf"],
    "int8": ["target-q8.gguf"],
    "mixture": ["granite-bf16.gguf"],
}
MIXTURE, WITHOUT_SIBLING = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
SHORT_SECTIONS = ("q4_k_m", "q4_0", "bf16")
SECTIONS = (
    *SHORT_SECTIONS,
    *("long_context", "bf16_others", "int8", "mixture", "self_draft", "load", "openvino", "transformers", "hops"),
)


class Comparison:
    def __init__(self, prompts: Path, folder: Path, out: Path, *, short: bool) -> None:
        self.prompts = asking(load_prompts(prompts), **GREEDY)
        self.short = [prompt for prompt in self.prompts if is_short(prompt)]
        # The short form asks one prompt of each task, and runs only the peer's best setting.
        self.decoded, self.settings = (self.prompts[:6], 1) if short else (self.prompts[:24], 2)
        self.threads, self.folder, self.is_short = usable_cores(), folder.resolve(), short
        self.results = Results(out, self.threads)
        self.record = self.results.record

    def q4_k_m(self) -> None:
        self._same_file("Q4_K_M")

    def q4_0(self) -> None:
        self._same_file("Q4_0")

    def bf16(self) -> None:
        self._trials("16 bits")
        with Tandem(self.threads) as server:
            self._decode("16 bits", server, sampled=not self.is_short)

    def long_context(self) -> None:
        prompts = asking([self._long_prompt(4000, 5)], max_tokens=96, min_tokens=96)
        for name in ("Q4_K_M", "Q4_0")[: self.settings]:
            # Flash attention, which a short trial cannot tell from its absence, is its best here.
            flags = [each.replace("-fa off", "-fa on") for each in best(self._trials(name), "decode", self.settings)]
            with self._serving(name, str(self.folder / "draft-q8.gguf")) as server:
                timings = self._against_llama(prompts, server, flags, context=4352)
            self.record(f"{name}: decode at 4,000 tokens", decode_rate, *timings)

    def bf16_others(self) -> None:
        trials = self._trials("16 bits")
        with Tandem(self.threads) as server:
            self.record("16 bits: JSON", decode_rate, *self._against_llama(STRUCTURED, server, best(trials, "decode")))
            self._prefill("16 bits", server)
            self._streams("16 bits", server)
            with server.awake():
                [plain] = run(server.answer, asking([REWRITE], draft_tokens=0))
                predicted = run(server.answer, asking([REWRITE], prediction=NOTICE))
            self.record("16 bits: a prediction", decode_rate, predicted, {"draft_tokens 0": [plain]})
            first, more = (
                self._long_prompt(700, 0),
                [{"role": "assistant", "content": "Noted."}, *conversation("Title?")],
            )
            cached, uncached = (
                server(Prompt("turn", [*each.input, *more], first.options))
                for each in (first, self._long_prompt(700, 9))
            )
            self.record("16 bits: a cached prefix", prefill_rate, [cached], {"uncached": [uncached]})

    def int8(self) -> None:
        self._trials("int8")
        with Tandem(self.threads, "--quantize", "int8") as server:
            self._decode("int8", server, sampled=False)

    def mixture(self) -> None:
        self._trials("mixture")
        with Tandem(self.threads, "--model", MIXTURE, "--max-context", "4096") as server:
            self._decode("mixture", server, sampled=False)

    def self_draft(self) -> None:
        prompts = self.short[: 4 if self.is_short else 12]
        for name, flags in (("--draft self", ("--draft", "self")), ("SmolLM3-3B", ("--model", WITHOUT_SIBLING))):
            with Tandem(self.threads, *flags) as server, server.awake():
                ours, plain = in_turns(prompts, server.answer, timed(server.client, draft_tokens=0))
            self.record(name, decode_rate, ours, {"draft_tokens 0": plain})

    def load(self) -> None:
        """Adaptive speculation against none, on cached prompts, so that only decoding is timed."""
        with tempfile.TemporaryDirectory() as folder:
            for name, draft in (("useless draft", _useless_draft(Path(folder))), ("real draft", DEFAULT_DRAFT)):
                with self._serving("Q4_0", draft) as server, server.awake():
                    for streams, tokens in ((1, 32), (8, 12), (32, 6)):
                        self._under_load(f"Q4_0: {streams} at once, {name}", server, streams, tokens)

    def openvino(self) -> None:
        """Its speculation is tried on a few prompts first, as llama-server's is."""
        with ExitStack() as stack:
            peers = {
                f"OpenVINO {draft}".strip(): OpenVino(self.folder, self.threads, draft)
                for draft in ("", "openvino-draft")
            }
            trials = {name: decode_rate(run(stack.enter_context(peer), self._trial)) for name, peer in peers.items()}
            self.results.data["peer"]["OpenVINO"], name = trials, max(trials, key=trials.__getitem__)
            ours, theirs = in_turns(
                self.decoded, stack.enter_context(Tandem(self.threads, "--quantize", "int4")), peers[name]
            )
        self.record("int4: decode, greedy", decode_rate, ours, {name: theirs})

    def transformers(self) -> None:
        from tandem.cluster.cli.bench.transformers_peer import Transformers

        peer = Transformers(DEFAULT_MODEL, 40, self.threads)
        self.results.data["peer"]["transformers"] = peer.trials
        with Tandem(self.threads) as server:
            ours, theirs = in_turns(asking(self.short[:4], max_tokens=40), server, peer)
        self.record("16 bits: decode, against transformers", decode_rate, ours, {peer.name: theirs})

    def hops(self) -> None:
        """A fixed draft length makes both sides do the same passes."""
        with (
            tandem.LLM(threads=self.threads, self_draft="off") as llm,
            Tandem(self.threads, "--self-draft", "off") as server,
        ):
            timed(llm)(WARM_UP)
            ours, local = in_turns(asking(self.short[:8], draft_tokens=3), server, timed(llm))
        self.record("16 bits: through gRPC and Ray", decode_rate, ours, {"in-process": local})

    def _same_file(self, name: str) -> None:
        self._trials(name)
        with self._serving(name, str(self.folder / "draft-q8.gguf")) as server:
            self._decode(name, server, sampled=True)
            self._prefill(name, server)
            self._streams(name, server)

    def _decode(self, name: str, server: Tandem, *, sampled: bool) -> None:
        """Each prompt greedy and then sampled, so that a server finds it in its cache the second time."""
        modes = {"greedy": GREEDY, "sampled": SAMPLED} if sampled else {"greedy": GREEDY}
        prompts = [each for prompt in self.decoded for mode in modes.values() for each in asking([prompt], **mode)]
        ours, theirs = self._against_llama(prompts, server, best(self._trials(name), "decode", self.settings))
        for start, mode in enumerate(modes):
            against = {flags: own[start :: len(modes)] for flags, own in theirs.items()}
            self.record(f"{name}: decode, {mode}", decode_rate, ours[start :: len(modes)], against)

    def _prefill(self, name: str, server: Tandem) -> None:
        prompts = [self._long_prompt(700, number) for number in range(self.settings)]
        timings = self._against_llama(prompts, server, best(self._trials(name), "prefill", self.settings))
        self.record(f"{name}: prefill, 700 tokens", prefill_rate, *timings)

    def _streams(self, name: str, server: Tandem) -> None:
        prompts, trials, theirs = asking(self.short[16:24], min_tokens=64), self._trials(name), {}
        with server.awake():
            ours = run(server.answer, prompts, 8)
        for flags in dict.fromkeys([*best(trials, "prefill"), *best(trials, "decode")][: self.settings]):
            with self._llama(flags, slots=8, context=4096) as llama:
                theirs[flags] = run(llama, prompts, 8)
        self.record(f"{name}: 8 streams", throughput, ours, theirs)

    def _under_load(self, name: str, server: Tandem, streams: int, tokens: int) -> None:
        # A prompt of whole blocks and one token more is cached but for that token.
        ids = [server.client.tokenize(self.short[index % 4].input) for index in range(streams)]
        options = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0.7}
        work = [Prompt("load", own[-33:], options | {"seed": seed}) for seed, own in enumerate(ids)]
        run(server.answer, asking(work[:4], max_tokens=2, min_tokens=2), 4)
        timings: dict[int | None, list[Timing]] = {None: [], 0: []}
        for length in (0, None, None, 0) * 4:  # many short turns, since a shared host's speed drifts
            timings[length] += run(server.answer, asking(work, draft_tokens=length), streams)
        self.record(name, throughput, timings[None], {"draft_tokens 0": timings[0]})

    def _against_llama(
        self, prompts: Sequence[Prompt], server: Contender, settings: list[str], context: int = 2048
    ) -> tuple[list[Timing], dict[str, list[Timing]]]:
        settings = list(dict.fromkeys(settings))
        with ExitStack() as stack:
            peers = [stack.enter_context(self._llama(flags, context=context)) for flags in settings]
            ours, *theirs = in_turns(prompts, server, *peers)
        return ours, dict(zip(settings, theirs, strict=True))

    def _trials(self, name: str) -> Trials:
        tried = self.results.data["peer"]
        if name not in tried:
            drafts = [NGRAMS] if name == "mixture" else [NGRAMS, *DRAFTS[: 2 if self.is_short else None]]
            tried[name] = tune(self._llama, FILES[name], drafts, self._trial)
            self.results.save()
        return tried[name]

    def _serving(self, name: str, draft: str) -> Tandem:
        return Tandem(self.threads, "--model", str(self.folder / FILES[name][0]), "--draft", draft)

    def _long_prompt(self, tokens: int, number: int) -> Prompt:
        """A system message of its own keeps it out of every cache."""
        text = self._tokenizer.decode(self._long_text[number % 2 * tokens :][: tokens - 30])
        turns = [{"role": "system", "content": f"{number} Be brief."}, *conversation(f"{text}\n\nSummarize all this.")]
        return Prompt("long", turns, GREEDY | {"max_tokens": 1})

    @cached_property
    def _llama(self) -> partial[Llama]:
        return partial(Llama, self.folder, self.threads)

    @cached_property
    def _trial(self) -> list[Prompt]:
        return asking(self.short[-2 if self.is_short else -4 :], max_tokens=32)

    @cached_property
    def _tokenizer(self) -> Any:
        return ModelInfo.load(DEFAULT_MODEL).tokenizer

    @cached_property
    def _long_text(self) -> list[int]:
        return self._tokenizer.encode(" ".join(text_of(prompt) for prompt in self.prompts if not is_short(prompt)))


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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--short", action="store_true", help="fewer prompts; by default only the first three sections")
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--out", type=Path, default=Path("docs/performance.json"))
    arguments = parser.parse_args()
    comparison = Comparison(arguments.prompts, arguments.folder, arguments.out, short=arguments.short)
    for section in arguments.only or (SHORT_SECTIONS if arguments.short else SECTIONS):
        getattr(comparison, section)()
    plot_ratios(comparison.results.data, arguments.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
