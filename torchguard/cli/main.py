"""Parses the command line."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from typing import Sequence

from ..state.flags import RunOptions
from ..version import __version__
from . import report_file, run, tasks
from .output import say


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
        "--no-wait", dest="wait", action="store_false", help="never wait for the GPU; explain afterwards"
    )
    runner.add_argument("--finite", choices=("step", "op"), help="stop at NaN or inf, and name its module or its op")
    runner.add_argument("--skip", action="append", default=[], metavar="NAMES", help="rules or families, with commas")
    runner.add_argument("--report", action="store_true", help="print what the guard did, at exit")
    runner.add_argument("--report-file", metavar="PATH", help="write the same as JSON, with a file for each rank")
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


def _refuse(problem: str) -> int:
    print(f"torchguard run: {problem}", file=sys.stderr)
    return 2


def _run(options: argparse.Namespace) -> int:
    target = options.target[1:] if options.target[:1] == ["--"] else options.target
    if not target:
        return _refuse("give a script, a command, or -m and a module")
    command = [sys.executable, "-m", *target] if options.is_module else run.command_for(target)
    if command is None:
        return _refuse(f"there is no script called {target[0]!r}, and no such command")
    skip = [name.strip() for names in options.skip for name in names.split(",") if name.strip()]
    if skip:
        from .rule_list import check_names

        try:
            check_names(skip)
        except ValueError as error:
            return _refuse(str(error))
    run_options = RunOptions(
        strict=options.strict,
        locate=options.locate,
        wait=options.wait,
        finite=options.finite,
        skip=skip,
        report=options.report,
        report_file=None if options.report_file is None else os.path.abspath(options.report_file),
        first_process=os.getpid(),
        task=tasks.find(command),
    )
    try:
        if run_options.report_file:
            report_file.prepare(run_options.report_file, run_options.task)
    except OSError as error:
        return _refuse(f"cannot write the report to {options.report_file!r}: {error.strerror}")
    try:
        return run.run(command, run_options)
    except OSError as error:
        return _refuse(f"cannot start {target[0]!r}: {error.strerror}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command == "run":
        return _run(options)
    if options.command == "rules":
        from .rule_list import rule_list

        say(rule_list())
        return 0
    if options.command == "build":
        from .build import build

        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it clears up
        return build()
    from .doctor import doctor

    return doctor(as_json=options.json, timeout=options.timeout, verifies=options.verify)
