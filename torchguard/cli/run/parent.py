"""Runs the job as a child, to learn how it ends, and stands for it towards the shell or the scheduler."""

from __future__ import annotations

import collections
import contextlib
import os
import resource
import select
import signal
import sys
import time
import traceback
from typing import Any, Callable, NoReturn, Sequence

_SECONDS_FOR_THE_SENDER = 0.05  # to reach the job's other processes, if it signals them one by one
_SECONDS_FOR_THE_WITNESS = 2
_SECONDS_FOR_THE_VERDICT = 10
_CHANGED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)  # an ignored signal would stay so after exec
_KERNEL, _SI_KERNEL = -1, 0x80  # as a sender, and as Linux marks that
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_FOR_THE_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


class Parent:
    """The child stays in this process group, so that the terminal and a pipeline see no difference."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)  # or the system might not report it
        self._child = self._watcher = self._witness = 0
        self._to_watcher = self._to_witness = self._from_witness = -1
        self._statuses: dict[int, int] = {}
        self._has_woken_the_witness = False
        self._to_pass_on: collections.deque[tuple[float, int, int | None]] = collections.deque()  # when, which, whose

    def start_job(self, execute: Callable[[], object]) -> int:
        """`execute` is called in the child, and does not return. Its OSError is raised here."""
        failure, to_fail = os.pipe()
        self._child = os.fork()
        if not self._child:
            try:
                for number in (signal.SIGINT,) * callable(signal.getsignal(signal.SIGINT)) + _CHANGED_BY_PYTHON:
                    signal.signal(number, signal.SIG_DFL)
                signal.signal(signal.SIGCHLD, self._on_child)
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
                execute()
            except OSError as error:
                os.write(to_fail, str(error.errno).encode())
            finally:
                os._exit(127)
        os.close(to_fail)
        with open(failure) as file:
            if code := file.read():
                raise OSError(int(code), os.strerror(int(code)))
        _close_the_jobs_files()
        return self._child

    def start_helpers(self, command: Sequence[str], watch: Callable[[int], None]) -> None:
        """`watch` is given a pipe, with a line for each signal and then the status. The job needs neither helper."""
        with contextlib.suppress(OSError):
            messages, self._to_watcher = os.pipe()
            self._watcher = _fork(lambda: self._be_the_watcher(watch, messages))
            os.close(messages)
        with contextlib.suppress(OSError):
            (questions, self._to_witness), (self._from_witness, answers) = os.pipe(), os.pipe()
            self._witness = _fork(lambda: self._be_the_witness(command, questions, answers))
            os.close(questions)
            os.close(answers)
        with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
            name.write("torchguard")  # or `killall python` would reach the job twice
        for pipe in {self._to_watcher, self._to_witness} - {-1}:
            os.set_blocking(pipe, False)

    def _be_the_watcher(self, watch: Callable[[int], None], messages: int) -> None:
        os.close(self._to_watcher)
        os.setsid()  # to outlive a SIGKILL for the whole group
        watch(messages)

    def _be_the_witness(self, command: Sequence[str], questions: int, answers: int) -> None:
        """It carries the job's words and none of ours, so that `pkill -f` finds it whenever it finds the job."""
        os.chdir(os.path.dirname(__file__))
        for pipe in (questions, answers):
            os.set_inheritable(pipe, True)
        numbers = map(str, (os.getppid(), self._child, questions, answers))
        os.execv(sys.executable, [sys.executable, "-I", "-S", "witness.py", *numbers, *command])

    def wait(self) -> int:
        """The job's status, which is negative for a signal."""
        while self._child not in self._statuses:
            number, sender = _next_signal(self._to_pass_on[0][0] if self._to_pass_on else None)
            if number not in (None, signal.SIGCHLD) and sender != os.getpid():  # as is SIGPIPE, if a helper has gone
                _tell(self._to_watcher, f"signal {number}\n".encode())
                self._to_pass_on.append((time.monotonic() + _SECONDS_FOR_THE_SENDER, number or 0, sender))
            while self._to_pass_on and self._to_pass_on[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):
                    self._pass_on(*self._to_pass_on.popleft()[1:])
            self._reap()
        return self._statuses[self._child]

    def _pass_on(self, number: int, sender: int | None) -> None:
        is_for_everyone = self._was_for_everyone(number) or (sender == _KERNEL and number in _FROM_THE_KEYBOARD)
        if number == signal.SIGCONT and self._has_woken_the_witness:
            is_for_everyone = self._has_woken_the_witness = False
        if not is_for_everyone:
            os.kill(os.getppid() if sender == self._child else self._child, number)
        elif self._has_left_the_group():
            os.killpg(self._child, number)

    def _was_for_everyone(self, number: int) -> bool:
        """Nothing in a signal says whether it was sent to the whole group, so a second member is asked."""
        while self._witness and select.select([self._from_witness], [], [], 0)[0] and os.read(self._from_witness, 64):
            pass  # an answer that came too late
        if not _tell(self._to_witness, bytes([number])):
            return False
        has_answered = select.select([self._from_witness], [], [], _SECONDS_FOR_THE_WITNESS)[0]
        return bool(has_answered) and os.read(self._from_witness, 1) == b"y"

    def _has_left_the_group(self) -> bool:
        """By `setpgrp()`, which would have done nothing if the job had been in our place."""
        return os.getpgrp() == os.getpid() and os.getpgid(self._child) == self._child

    def _reap(self) -> None:
        """Any child, since the first process of a container inherits the orphans."""
        with contextlib.suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                process, status = changed
                if os.WIFSTOPPED(status):
                    if process == self._child:
                        self._stop_too(os.WSTOPSIG(status))
                    elif process == self._witness:  # the group was stopped, and only this process continued
                        self._has_woken_the_witness = True
                        os.kill(process, signal.SIGCONT)
                elif process in (self._child, self._watcher, self._witness):
                    self._statuses[process] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _stop_too(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if number in _FOR_THE_TERMINAL and self._has_left_the_group():
                with open("/dev/tty") as terminal:
                    if os.tcgetpgrp(terminal.fileno()) == os.getpid():
                        os.tcsetpgrp(terminal.fileno(), self._child)
                        return os.killpg(self._child, signal.SIGCONT)
        if signal.SIGCONT not in (*signal.sigpending(), *(each for _, each, _ in self._to_pass_on)):
            _tell(self._to_witness, b"\0")
            _suffer(number)
            _tell(self._to_witness, b"\0")

    def dismiss_helpers(self) -> bool:
        """Whether the watcher has done its work. It may be held up by a pipe that nobody reads."""
        _tell(self._to_watcher, f"status {self._statuses[self._child]}\n".encode())
        self._end(self._witness, seconds=0)
        is_late = self._end(self._watcher, _SECONDS_FOR_THE_VERDICT)
        return is_late or self._statuses.get(self._watcher) == 0

    def _end(self, helper: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while helper and helper not in self._statuses:
            if time.monotonic() >= deadline:
                os.kill(helper, signal.SIGKILL)
                os.waitpid(helper, 0)
                return True
            time.sleep(0.005)
            self._reap()
        return False


def exit_status_for(status: int) -> int:
    """If a signal has ended the job, it ends this process too."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
        _suffer(-status)
    return status if status >= 0 else 128 - status  # the first process of a container cannot signal itself


def _suffer(number: int) -> None:
    if number not in (signal.SIGKILL, signal.SIGSTOP):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def _next_signal(deadline: float | None) -> tuple[int | None, int | None]:
    """And its sender, where the system tells."""
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    seconds = None if deadline is None else max(0.0, deadline - time.monotonic())
    if seconds is not None and not signal.sigpending():
        time.sleep(min(seconds, 0.002))  # not every system has `sigtimedwait`
        return None, None
    if sys.platform == "darwin":
        number = signal.sigwait(numbers)
        return None if number == signal.SIGPIPE else number, None
    info = signal.sigwaitinfo(numbers)
    return info.si_signo, _KERNEL if info.si_code == _SI_KERNEL else info.si_pid  # 0 from outside a container


def _tell(pipe: int, message: bytes) -> bool:
    try:
        return os.write(pipe, message) > 0
    except OSError:
        return False


def _fork(work: Callable[[], Any]) -> int:
    return os.fork() or _work_and_exit(work)


def _work_and_exit(work: Callable[[], Any]) -> NoReturn:
    try:
        work()
        os._exit(0)
    except BaseException:
        print("torchguard: a helper of `run` has failed, and the job goes on. Please report this.", file=sys.stderr)
        traceback.print_exc()
    finally:
        os._exit(1)


def _close_the_jobs_files() -> None:
    """All but stderr. Whoever holds the other end of a pipe has to notice when the job closes it."""
    with contextlib.suppress(OSError):
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2}:
            with contextlib.suppress(OSError):
                if os.get_inheritable(descriptor):
                    os.close(descriptor)
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:  # the job may have been started with some of them closed
        pass
    for descriptor in (0, 1):
        os.dup2(null, descriptor)
    os.close(null)
