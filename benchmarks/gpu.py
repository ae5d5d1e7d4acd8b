"""`make gpu`: the CUDA tests, the known-bad table and the benchmarks on a real card, in one report."""

import argparse
import collections
import contextlib
import functools
import gc
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from torchguard.cli.build.command import build
from torchguard.front import binary
from torchguard.reroute import cdist

from . import front
from .models import MODELS, Scale
from .timing import finite_variants, interleaved

ROOT = Path(__file__).parents[1]


def tests(options):
    for has_front in (False, True):
        yield f"\n{'With' if has_front else 'Without'} the compiled front:\n"
        yield from _tests(options, has_front)


def _tests(options, has_front):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", "-p", "tests.isolation"]
        # With this, asking whether there is a GPU does not start CUDA, so that the workers can be forked.
        environment = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "ONE_TEST_PER_PROCESS": "1"}
        environment["TORCHGUARD_FRONT"] = str(int(has_front))
        finished = subprocess.run([*command, f"--results={results}", *options.tests], cwd=ROOT, env=environment)
        rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
    options.failed |= finished.returncode != 0
    counts = collections.Counter(row["outcome"] for row in rows)
    yield f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    yield from (f"\n{row['test']}\n\n```text\n{row['detail']}\n```" for row in rows if row["outcome"] == "failed")


def table(options):
    command = [sys.executable, "-m", "torchguard", "doctor", "--verify", "--json"]
    finished = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    options.failed |= finished.returncode != 0
    yield "| Call | Condition | Verdict | Detail |\n| --- | --- | --- | --- |"
    for row in json.loads(finished.stdout)["verified"]:
        yield f"| {row['call']} | {row['condition']} | {row['verdict']} | {row['detail'][:120]} |"


def calls(options):
    return front.table(front.calls(), options.seconds / 4)


def steps(options):
    guards = {name: variant for name, variant in front.VARIANTS.items() if name != "Plain"}
    return _over_plain(options, {"Plain again": contextlib.nullcontext, **guards}, list(MODELS))


def finite(options):
    names = [name for name in MODELS if name.startswith(("MLP", "ResNet", "GPT-2 training", "Llama"))]
    return _over_plain(options, finite_variants(wait=False), names)


def _over_plain(options, variants, names):
    yield f"| Step | Plain, ms | {' | '.join(variants)} |\n" + "| --- " * (2 + len(variants)) + "|"
    for name in names:
        make, library = MODELS[name]
        if not importlib.util.find_spec(library):
            yield f"| {name} | needs {library} |"
            continue
        torch.manual_seed(0)
        step, timed = make(Scale("cuda", options.toy)), {"Plain": contextlib.nullcontext, **variants}
        plain, ratios = interleaved(
            step, timed, options.seconds, torch.cuda.synchronize, sample_seconds=options.seconds / 40
        )
        yield f"| {name} | {plain * 1e3:.1f} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios.values()) + " |"
        del step
        gc.collect()
        torch.cuda.empty_cache()


def tiles(options):
    yield "| cdist, p=1, width | torch's kernel, ms | Tiles |\n| --- | --- | --- |"
    for width in (3, 32, 128, cdist.WIDEST_FOR_ARITHMETIC, 512):
        x, tiling = (
            torch.randn(8 if options.toy else 4096, width, device="cuda"),
            cdist.Tiling(1.0, lambda *_: True, 2**29),
        )
        forms = {
            "plain": functools.partial(torch.cdist, x, x, 1),
            "tiled": functools.partial(cdist.forward, x, x, tiling),
        }
        plain, ratios = interleaved(forms, dict.fromkeys(forms, contextlib.nullcontext), 0, torch.cuda.synchronize)
        yield f"| {width} | {plain * 1e3:.1f} | {ratios['tiled']:.3f} |"


PARTS = {part.__name__: part for part in (tests, table, calls, steps, finite, tiles)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tests", nargs="+", default=[], help="arguments for pytest")
    parser.add_argument("--seconds", type=float, default=8, help="for each row")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try this script")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    options = parser.parse_args(namespace=argparse.Namespace(failed=False))
    if not torch.cuda.is_available():
        sys.exit("There is no GPU that torch can use, so nothing was run and no report was written.")
    warnings.simplefilter("ignore")
    if binary.find() is None and build():
        sys.exit("The compiled front could not be built, so nothing was run and no report was written.")
    lines = [f"# {torch.cuda.get_device_name()}, torch {torch.__version__}" + ", toy sizes" * options.toy]
    for name in options.parts:
        lines.append(f"\n## {name.capitalize()}\n")
        for line in PARTS[name](options):
            print(line, flush=True)
            lines.append(line)
            options.report.write_text("\n".join([*lines, ""]), encoding="utf-8")  # a long run may be cut short
    print(f"The report is {options.report}")
    sys.exit(options.failed)


if __name__ == "__main__":
    main()
