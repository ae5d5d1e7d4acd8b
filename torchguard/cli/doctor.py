"""`torchguard doctor`: runs the examination, and prints the diagnosis."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any, Iterator, NamedTuple

from .. import limits
from ..releases import dotted, parse_build
from . import diagnosis, examination
from .diagnosis import Facts, Problem
from .run import SETTINGS_VARIABLE

_SLOWEST_IMPORT_SECONDS = 120


class _Outcome(NamedTuple):
    records: list[Facts]
    mishap: str | None  # "crashed" or "hung"
    detail: str


def _examine(timeout: float, *arguments: str) -> _Outcome:
    # Unguarded, or a fallback would hide a broken solver.
    environment = {name: value for name, value in os.environ.items() if name not in ("TORCHGUARD", SETTINGS_VARIABLE)}
    command = [sys.executable, "-m", examination.__name__, *arguments]
    try:
        finished = subprocess.run(command, capture_output=True, env=environment, timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        output, mishap, detail = expired.stdout or b"", "hung", f"no answer in {timeout:g} seconds"
    else:
        last_words = finished.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        status = f"signal {-finished.returncode}" if finished.returncode < 0 else f"exit status {finished.returncode}"
        output, detail = finished.stdout, f"{last_words} ({status})".strip()
        mishap = "crashed" if finished.returncode else ""
    lines = output.decode(errors="replace").splitlines()
    records = [json.loads(line.partition(examination.MARK)[2]) for line in lines if examination.MARK in line]
    return _Outcome(records, mishap or None, detail)


def _trials(index: int, timeout: float) -> dict[str, Facts]:
    outcome = _examine(timeout, str(index))
    trials = {name: {"outcome": "not run", "detail": ""} for name in examination.TRIALS}
    last = examination.TRIALS[0]
    for record in outcome.records:
        last = record["trial"]
        trials[last] = {"outcome": record["outcome"], "detail": record.get("detail", "")}
    if outcome.mishap:
        trials[last] = {"outcome": outcome.mishap, "detail": outcome.detail}
    return trials


def _known_bad(facts: Facts) -> list[dict[str, str]]:
    build = parse_build(facts["torch"], facts["cuda"], facts["rocm"])
    applying = (
        limit for rule in dict.fromkeys(each.rule for each in limits.LIMITS) for limit in limits.applying(build, rule)
    )
    return [
        {"call": each.call, "condition": each.condition, "result": each.result, "link": each.link} for each in applying
    ]


def examine(timeout: float) -> Facts:
    outcome = _examine(max(timeout, _SLOWEST_IMPORT_SECONDS))
    facts: Facts = {"torch": None, "cuda": None, "rocm": None, "driver": None, "architectures": [], "cards": []}
    for record in outcome.records:
        facts.update(record)
    problems = list(diagnosis.installation_problems(facts)) if "available" in facts else []
    if outcome.mishap and not problems:
        step = "Starting the GPU" if facts["torch"] else "Importing torch"
        remedy = "Reinstall torch in a new virtual environment. On a machine with a GPU, check that nvidia-smi works."
        problems.append(Problem(f"{step} {outcome.mishap}: {outcome.detail}", remedy))
    shared_cause = bool(problems)
    for index, card in enumerate(facts["cards"]):
        label = f"card {index} ({card['name']})"
        card.update(code=diagnosis.card_code(card, facts), trials=_trials(index, timeout))
        causes = list(diagnosis.code_problems(label, card, facts))
        problems += [*causes, *diagnosis.trial_problems(label, card, shared_cause or bool(causes))]
    if problems:
        verdict = f"{len(problems)} problem{'s' * (len(problems) > 1)} found."
    else:
        verdict = "No problem found." + ("" if facts["cards"] else f" {diagnosis.why_no_gpu(facts)}")
    known_bad = _known_bad(facts) if facts["torch"] else []
    return {
        **facts,
        "problems": [problem._asdict() for problem in problems],
        "verdict": verdict,
        "known_bad": known_bad,
    }


def _lines(result: Facts) -> Iterator[str]:
    def row(label: str, text: Any) -> str:
        return f"{label:<9}{text}"

    build = f"ROCm {result['rocm']}" if result["rocm"] else f"CUDA {result['cuda']}" if result["cuda"] else "CPU only"
    supported = (result["driver"] or {}).get("cuda")
    yield row("Python", f"{result.get('python')} on {result.get('system')} {result.get('machine')}")
    yield row("torch", f"{result['torch']}, {build}" if result["torch"] else "does not import")
    if not result["rocm"]:
        yield row("driver", f"NVIDIA, up to CUDA {dotted(supported)}" if supported else "no NVIDIA driver found")
    for index, card in enumerate(result["cards"]):
        target = card["gfx"] or f"compute capability {dotted(card['capability'])}"
        code = {
            "binary": "torch has code for it",
            "ptx": "torch has PTX for it (slow to start)",
            None: "no code for it",
        }
        yield row(f"card {index}", f"{card['name']}, {card['memory_gib']} GiB, {target}: {code[card['code']]}")
        yield from (row("", f"{name:<17}{trial['outcome']}") for name, trial in card["trials"].items())
    yield f"\n{result['verdict']}"
    for problem in result["problems"]:
        yield f"- {problem['problem']}\n  {problem['remedy']}"
    if result["known_bad"]:
        yield "\nGPU calls that this torch gets wrong, and that torchguard reroutes:"
        yield from (f"- {each['call']}: {each['condition']}" for each in result["known_bad"])
    elif result["torch"]:
        yield "\nNo known-bad call applies to this torch."


def doctor(as_json: bool, timeout: float) -> int:
    result = examine(timeout)
    print(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))
    return 1 if result["problems"] else 0
