"""A second member of the job's process group, which deals with the signals that `run` cannot judge or catch.

It tells `run` whether a signal came here too, and so to the job. It passes on a SIGKILL or a SIGSTOP that `run` got.
Usage: witness.py RUN JOB QUESTIONS ANSWERS. A question is a signal's number, or 0 before and after `run` stops itself.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` itself would take another megabyte
import os
import select
import sys
import time

SECONDS_FOR_THE_QUESTION = 2
SECONDS_FOR_A_REPEAT = 0.15  # `timeout` signals the command and then its group, which the job sees as one signal
SECONDS_BETWEEN_LOOKS = 0.2

fresh_until: dict[int, float] = {}


def note(number: int, _: object = None) -> None:
    fresh_until[number] = time.monotonic() + SECONDS_FOR_THE_QUESTION


def came_here(number: int) -> bool:
    now, until = time.monotonic(), fresh_until.get(number, 0.0)
    fresh_until[number] = min(until, now + SECONDS_FOR_A_REPEAT)
    return now < until


def is_stopped(process: int) -> bool:
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False


def main(run: int, job: int, questions: int, answers: int) -> None:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, note)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    stopped_itself = were_apart = False
    while True:
        if not select.select([questions], [], [], SECONDS_BETWEEN_LOOKS)[0]:
            are_apart = is_stopped(run) and not is_stopped(job)
            if are_apart and were_apart and stopped_itself:
                note(signal.SIGCONT)  # the job has had its own
                os.kill(run, signal.SIGCONT)
            elif are_apart and were_apart:
                os.kill(job, signal.SIGSTOP)
            were_apart = are_apart
        elif not (question := os.read(questions, 1)):
            return os.kill(job, signal.SIGKILL)
        elif question == b"\0":
            stopped_itself = not stopped_itself
        else:
            os.write(answers, b"y" if came_here(question[0]) else b"n")


if __name__ == "__main__":
    os.close(2)  # the job may be gone by the time that it is signalled, and that is no news
    main(*map(int, sys.argv[1:5]))
