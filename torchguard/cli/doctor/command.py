"""`torchguard doctor`: runs the examination, and prints the diagnosis."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any, Iterator, NamedTuple

from ...reroute import known_bugs, table, uncovered
from ...runtime.releases import dotted, parse_build, parse_release
from ...state.flags import RUN_VARIABLE
from .. import say
from . import diagnosis, examination
from .diagnosis import Facts, Problem
from .verification import Verdict, verify

_SLOWEST_IMPORT_SECONDS = 120


class _Examined(NamedTuple):
    records: list[Facts]
    mishap: str | None  # "crashed" or "hung"
    detail: str


def _examine(timeout: float, *arguments: str) -> _Examined:
    # Unguarded, or a fallback would hide a broken solver.
    environment = {name: value for name, value in os.environ.items() if name not in ("TORCHGUARD", RUN_VARIABLE)}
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
    return _Examined(records, mishap or None, detail)


def _trials(index: int, timeout: float) -> tuple[dict[str, Facts], float | None]:
    """Each trial's outcome, and the card's free memory."""
    outcome = _examine(timeout, str(index))
    trials = {name: {"outcome": "not run", "detail": ""} for name in examination.TRIALS}
    last = examination.TRIALS[0]
    for record in (line for line in outcome.records if "trial" in line):
        last = record["trial"]
        trials[last] = {"outcome": record["outcome"], "detail": record.get("detail", "")}
    if outcome.mishap:
        trials[last] = {"outcome": outcome.mishap, "detail": outcome.detail}
    return trials, next((line["free_gib"] for line in outcome.records if "free_gib" in line), None)


def _rows(facts: Facts) -> list[known_bugs.KnownBug]:
    build = parse_build(facts["torch"], facts["cuda"], facts["rocm"]) if facts["torch"] else None
    return known_bugs.applying(table.KNOWN_BUGS, build) if build else []


def _not_covered(facts: Facts) -> list[Facts]:
    built_for = {uncovered.CUDA: "cuda", uncovered.ROCM: "rocm", uncovered.MPS: "mps", uncovered.XPU: "xpu"}
    devices = [device for device, fact in built_for.items() if facts.get(fact)]
    entries = uncovered.applying(parse_release(facts["torch"]), devices) if devices else []
    return [
        {"call": entry.call, "result": entry.happens, "advice": entry.advice, "link": entry.link} for entry in entries
    ]


def examine(timeout: float) -> Facts:
    outcome = _examine(max(timeout, _SLOWEST_IMPORT_SECONDS))
    facts: Facts = {"torch": None, "cuda": None, "rocm": None, "driver": None, "architectures": [], "cards": []}
    for record in outcome.records:
        facts.update(record)
    problems = list(diagnosis.installation_problems(facts)) if "available" in facts else []
    if outcome.mishap and not problems:
        step = "Starting the GPU" if facts["torch"] else "Importing torch"
        fallback = "Reinstall torch in a new virtual environment. On a machine with a GPU, check that nvidia-smi works."
        problems.append(Problem(f"{step} {outcome.mishap}: {outcome.detail}", fallback))
    shared_cause = bool(problems)
    for index, card in enumerate(facts["cards"]):
        label = f"card {index} ({card['name']})"
        trials, free_gib = _trials(index, timeout)
        card.update(code=diagnosis.card_code(card, facts), trials=trials, free_gib=free_gib or card["memory_gib"])
        causes = list(diagnosis.code_problems(label, card, facts))
        problems += [*causes, *diagnosis.trial_problems(label, card, shared_cause or bool(causes))]
    if problems:
        verdict = f"{len(problems)} problem{'s' * (len(problems) > 1)} found."
    else:
        verdict = "No problem found." + ("" if facts["cards"] else f" {diagnosis.why_no_gpu(facts)}")
    known_bad = [
        {"call": row.call, "condition": row.condition, "result": row.symptom.value, "link": row.link}
        for row in _rows(facts)
    ]
    return {
        **facts,
        "problems": [problem._asdict() for problem in problems],
        "verdict": verdict,
        "known_bad": known_bad,
        "not_covered": _not_covered(facts),
    }


def _lines(result: Facts) -> Iterator[str]:
    def row(label: str, text: Any) -> str:
        return f"{label:<9}{text}"

    build = f"ROCm {result['rocm']}" if result["rocm"] else f"CUDA {result['cuda']}" if result["cuda"] else "CPU only"
    build = "XPU" if result.get("xpu") else build
    supported = (result["driver"] or {}).get("cuda")
    yield row("Python", f"{result.get('python')} on {result.get('system')} {result.get('machine')}")
    yield row("torch", f"{result['torch']}, {build}" if result["torch"] else "does not import")
    if result.get("front"):
        yield row("front", result["front"])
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
    yield from _known_bad_lines(result)


def _known_bad_lines(result: Facts) -> Iterator[str]:
    if result.get("verified"):
        yield "\nKnown-bad calls, tried on card 0:"
        for call in result["verified"]:
            is_odd = call["verdict"] in (Verdict.STILL_WRONG.value, Verdict.SKIPPED.value)
            verdict = call["verdict"].upper() if call["verdict"] == Verdict.STILL_WRONG.value else call["verdict"]
            yield f"- {verdict}: {call['call']}: {call['condition']}" + f"\n  {call['detail']}" * is_odd
    elif "verified" in result:
        yield "\nNothing was verified: that needs a working GPU."
    elif result["known_bad"]:
        yield "\nGPU calls that this torch gets wrong, and that torchguard reroutes:"
        yield from (f"- {call['call']}: {call['condition']}" for call in result["known_bad"])
    elif result.get("mps") or result.get("xpu"):
        yield "\ntorchguard has no fallbacks on MPS and XPU, and its checks have never been tried there."
    elif result["torch"]:
        yield "\nNo known-bad call applies to this torch."
    if result["not_covered"]:
        yield "\nGPU calls that this torch is reported to get wrong, and that torchguard does not reroute:"
        yield from (f"- {call['call']}. {call['result']} {call['advice']}" for call in result["not_covered"])


def doctor(as_json: bool, timeout: float, verifies: bool = False) -> int:
    result = examine(timeout)
    if verifies:
        can_verify = result["cards"] and not result["problems"]
        result["verified"] = verify(_rows(result), result["cards"][0]["free_gib"], timeout) if can_verify else []
    say(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))
    is_still_wrong = any(row["verdict"] == Verdict.STILL_WRONG.value for row in result.get("verified", ()))
    return 1 if result["problems"] or is_still_wrong else 0
