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
from .verification import Verdict, about, verify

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


def _has_a_card(facts: Facts) -> bool:
    """Even one that torch cannot use yet."""
    return bool(facts["cards"] or (facts["driver"] or {}).get("cards"))


def _rows(facts: Facts) -> list[known_bugs.KnownBug]:
    """Those that concern this machine."""
    build = parse_build(facts["torch"], facts["cuda"], facts["rocm"]) if facts["torch"] else None
    rows = known_bugs.applying(table.KNOWN_BUGS, build) if build else []
    return [row for row in rows if row.on_cpu or _has_a_card(facts)]


def _not_covered(facts: Facts) -> list[Facts]:
    built_for = {uncovered.MPS: "mps", uncovered.XPU: "xpu"}
    built_for.update({uncovered.CUDA: "cuda", uncovered.ROCM: "rocm"} if _has_a_card(facts) else {})
    devices = [uncovered.CPU, *(device for device, fact in built_for.items() if facts.get(fact))]
    return [
        {"device": each.device, "call": each.call, "result": each.happens, "advice": each.advice, "link": each.link}
        for each in (uncovered.applying(parse_release(facts["torch"]), devices) if facts["torch"] else [])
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
    known_bad = [{**about(row), "result": row.symptom.value, "link": row.link} for row in _rows(facts)]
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
        yield "\nKnown-bad calls, each tried plain and guarded:"
        for call in result["verified"]:
            is_odd = call["verdict"] in (Verdict.STILL_WRONG.value, Verdict.SKIPPED.value)
            verdict = call["verdict"].upper() if call["verdict"] == Verdict.STILL_WRONG.value else call["verdict"]
            yield (
                f"- {verdict}: {call['device']}: {call['call']}: {call['condition']}" + f"\n  {call['detail']}" * is_odd
            )
    elif result["known_bad"]:
        yield "\nCalls that this torch gets wrong on this machine, and that torchguard reroutes:"
        yield from (f"- {call['device']}: {call['call']}: {call['condition']}" for call in result["known_bad"])
    elif result["torch"]:
        yield "\ntorchguard reroutes no call of this torch on this machine."
    if "verified" in result and len(result["verified"]) < len(result["known_bad"]):
        yield "\nThe calls on the GPU were not tried: that needs a working one."
    if result.get("mps") or result.get("xpu"):
        yield "\ntorchguard has no fallbacks on MPS and XPU, and its checks have never been tried there."
    if result["not_covered"]:
        yield "\nCalls that this torch is known or reported to get wrong, and that torchguard does not reroute:"
        for call in result["not_covered"]:
            yield f"- {call['device']}: {call['call']}. {call['result']} {call['advice']}"


def doctor(as_json: bool, timeout: float, verifies: bool = False) -> int:
    result = examine(timeout)
    if verifies:
        has_a_working_card = result["cards"] and not result["problems"]
        rows = [row for row in _rows(result) if row.on_cpu or has_a_working_card]
        result["verified"] = verify(rows, result["cards"][0]["free_gib"] if has_a_working_card else 0, timeout)
    say(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))
    is_still_wrong = any(row["verdict"] == Verdict.STILL_WRONG.value for row in result.get("verified", ()))
    return 1 if result["problems"] or is_still_wrong else 0
