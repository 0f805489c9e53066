"""What a check yields, and the report that prints each result and rewrites its JSON file as the result comes."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

FORMAT = 1


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"  # a wrong result
    ERROR = "ERROR"  # a check that raised, crashed or ran out of time
    MET = "met"
    MISSED = "MISSED"  # an aim for speed
    MEASURED = "measured"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    value: float | None = None
    unit: str = ""
    aim: str = ""
    detail: str = ""

    def __str__(self) -> str:
        amount = "" if self.value is None else f"{self.value:.{0 if abs(self.value) >= 100 else 2}f} {self.unit}"
        facts = filter(None, (amount.strip(), self.aim and f"aim: {self.aim}", self.detail))
        return f"  {self.status:9}{self.name}: {'; '.join(facts)}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def check(name: str, holds: object, detail: str) -> Result:
    return Result(name, Status.PASSED if holds else Status.FAILED, detail=detail)


def figure(name: str, value: float, unit: str, detail: str = "") -> Result:
    return Result(name, Status.MEASURED, value, unit, detail=detail)


def at_least(name: str, value: float, least: float, unit: str, detail: str = "") -> Result:
    return Result(name, Status.MET if value >= least else Status.MISSED, value, unit, f"at least {least:g}", detail)


def at_most(name: str, value: float, most: float, unit: str, detail: str = "") -> Result:
    return Result(name, Status.MET if value <= most else Status.MISSED, value, unit, f"at most {most:g}", detail)


def skipped(name: str, reason: str) -> Result:
    return Result(name, Status.SKIPPED, detail=reason)


class Report:
    def __init__(self, path: Path, *, toy: bool) -> None:
        self._path, self._toy = path, toy
        self._machine: dict[str, Any] = {}
        self._parts: dict[str, dict[str, Any]] = {}
        self._write()

    def describe(self, machine: dict[str, Any]) -> None:
        if not self._machine:
            self._machine = machine
            print(", ".join(f"{name}: {value}" for name, value in machine.items()), flush=True)

    def add(self, part: str, result: Result, seconds: float) -> None:
        """`seconds` is the time that its part has taken so far."""
        if part not in self._parts:
            print(f"\n{part}")
        if self._toy and result.status in (Status.MET, Status.MISSED):
            result = replace(result, status=Status.MEASURED)
        print(result, flush=True)
        if result.value is not None and not math.isfinite(result.value):  # JSON has no such number
            result = replace(result, value=None)
        entry = self._parts.setdefault(part, {"seconds": 0, "results": []})
        entry["seconds"] = round(seconds, 1)
        entry["results"].append(asdict(result))
        self._write()

    def finish(self) -> int:
        """Repeat what went wrong, and return the exit status."""
        results = [Result(**each) for part in self._parts.values() for each in part["results"]]
        counts = Counter(result.status for result in results)
        print(f"\n{', '.join(f'{counts[each]} {each}' for each in Status if counts[each])}; written to {self._path}")
        for result in results:
            if result.status in (Status.FAILED, Status.ERROR, Status.MISSED):
                print(result)
        if self._toy:
            print("A toy run: its figures mean nothing, and no aim is judged.")
        return 1 if counts[Status.FAILED] or counts[Status.ERROR] else 3 if counts[Status.MISSED] else 0

    def _write(self) -> None:
        whole = {"format": FORMAT, "toy": self._toy, "machine": self._machine, "parts": self._parts}
        self._path.write_text(json.dumps(whole, indent=1) + "\n")
