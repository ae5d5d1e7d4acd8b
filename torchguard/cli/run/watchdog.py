"""Ends a process that was sent SIGTERM and has not ended itself. Usage: watchdog.py PID, with its socket as stdin."""

import contextlib
import os
import signal
import socket
import sys
import time

SECONDS_FOR_THE_REPORT = 3


def watch(process: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process of a job
    if not socket.socket(fileno=sys.stdin.fileno()).recv(1, socket.MSG_PEEK):
        return  # the process has ended
    with contextlib.suppress(ProcessLookupError):
        for number in (signal.SIGTERM, signal.SIGKILL):  # the second, where a handler cannot be made to run only once
            time.sleep(SECONDS_FOR_THE_REPORT)
            os.kill(process, number)


if __name__ == "__main__" and os.fork() == 0:  # as an orphan, so that the program finds no child that it did not start
    watch(int(sys.argv[1]))
