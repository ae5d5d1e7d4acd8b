"""Parses the command line."""

from __future__ import annotations

import argparse
import signal
import sys
from typing import Sequence

from ..version import __version__
from . import say
from .run import command as run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchguard", description="Guards PyTorch ops at run time.")
    parser.add_argument("--version", action="version", version=f"torchguard {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    runner = commands.add_parser(
        "run",
        help="run a script, a module or any command, and its child processes, guarded",
        usage="torchguard run [options] (script.py | -m module | command) [args ...]",
        allow_abbrev=False,
    )
    runner.add_argument("--strict", action="store_true", help="raise instead of running in tiles or on the CPU")
    runner.add_argument("--locate", action="store_true", help="find the line that launched a failing kernel (slow)")
    runner.add_argument(
        "--no-wait", dest="wait", action="store_false", help="never sync with the GPU; explain afterwards"
    )
    runner.add_argument("--finite", choices=("step", "op"), help="stop at NaN or inf, and name its module or its op")
    runner.add_argument("--skip", action="append", default=[], metavar="NAMES", help="rules or families, with commas")
    runner.add_argument("--report", action="store_true", help="print what the guard did, at exit")
    runner.add_argument("--report-file", metavar="PATH", help="write the same as JSON, with a file for each rank")
    runner.add_argument(
        "--stall",
        type=_seconds,
        metavar="SECONDS",
        help="say what each process is doing after that long without progress",
    )
    runner.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    runner.add_argument("target", nargs=argparse.REMAINDER, help="the script, module or command, and its own arguments")

    commands.add_parser("rules", help="list the names that skip takes, and which are active on this torch")

    commands.add_parser("build", help="compile the front, which makes guarded calls several times as fast")

    doctor = commands.add_parser("doctor", help="check that this torch, driver and GPU work together")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.add_argument("--verify", action="store_true", help="run each known-bad call on the card, plain and guarded")
    doctor.add_argument(
        "--timeout", type=_seconds, default=120, metavar="SECONDS", help="for each trial (default: 120)"
    )
    return parser


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdigit() or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command == "run":
        return run.main(options)
    if options.command == "rules":
        from .rules import rule_list

        say(rule_list())
        return 0
    if options.command == "build":
        from .build.command import build

        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it clears up
        return build()
    from .doctor.command import doctor

    return doctor(as_json=options.json, timeout=options.timeout, verifies=options.verify)
