"""Parses the command line."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Sequence

from .. import __version__
from . import run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchguard", description="Guards PyTorch ops at run time.")
    parser.add_argument("--version", action="version", version=f"torchguard {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    runner = commands.add_parser(
        "run",
        help="run a script or module, and its child processes, guarded",
        usage="torchguard run [--strict] [--locate] [--skip NAMES] [--report] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    runner.add_argument("--strict", action="store_true", help="raise instead of running in tiles or on the CPU")
    runner.add_argument("--locate", action="store_true", help="find the line that launched a failing kernel (slow)")
    runner.add_argument("--skip", action="append", default=[], metavar="NAMES", help="rules or families, with commas")
    runner.add_argument("--report", action="store_true", help="print what the guard did, at exit")
    runner.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    runner.add_argument("target", nargs=argparse.REMAINDER, help="the script or module, and its own arguments")

    commands.add_parser("rules", help="list the names that skip takes, and which are active on this torch")

    doctor = commands.add_parser("doctor", help="check that this torch, driver and GPU work together")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.add_argument("--timeout", type=_seconds, default=120, metavar="SECONDS", help="for each card (default: 120)")
    return parser


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdigit() or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def _refuse(problem: str) -> int:
    print(f"torchguard run: {problem}", file=sys.stderr)
    return 2


def _run(options: argparse.Namespace) -> int:
    target = options.target[1:] if options.target[:1] == ["--"] else options.target
    if not target:
        return _refuse("give a script, or -m and a module")
    if not options.is_module and not os.path.exists(target[0]):
        return _refuse(f"there is no script called {target[0]!r}")
    skip = [name.strip() for names in options.skip for name in names.split(",") if name.strip()]
    if skip:
        from .rule_list import check_names

        try:
            check_names(skip)
        except ValueError as error:
            return _refuse(str(error))
    settings = run.Settings(options.strict, options.locate, skip, options.report, os.getpid())
    return run.run(["-m" if options.is_module else "--", *target], settings)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command == "run":
        return _run(options)
    if options.command == "rules":
        from .rule_list import rule_list

        print(rule_list())
        return 0
    from .doctor import doctor

    return doctor(as_json=options.json, timeout=options.timeout)
