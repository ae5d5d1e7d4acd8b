"""`run` stays as the job's parent, and neither the job nor whoever started it can tell."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ..support import ROOT, script, since
from .jobs import RUN, Job, state_of, until

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
COUNTS_SIGNALS = """
    import os, signal, time
    for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM, signal.SIGWINCH, signal.SIGCONT):
        signal.signal(number, lambda number, _: os.write(1, b"%d " % number))
    with open("pid", "w") as file:
        file.write(str(os.getpid()))
    open("arrived", "w").close()
    while not os.path.exists("end"):
        time.sleep(0.01)
"""


def started(folder, code=COUNTS_SIGNALS, **options):
    job = Job(folder, code, **options)
    until(job.has_arrived)
    until(lambda: any(b"witness" in Path(f"/proc/{each}/cmdline").read_bytes() for each in job.processes()))
    job.child = int((folder / "pid").read_text())
    return job


def finish(job):
    (job.folder / "end").touch()
    assert job.process.wait(30) == 0
    assert not job.processes() and not list(job.temporary.glob("torchguard*"))


SENDERS = {
    "to run": lambda job, number: os.kill(job.process.pid, number),
    "to the group": lambda job, number: os.killpg(job.process.pid, number),
    "to each process": lambda job, number: [os.kill(each, number) for each in job.processes()],
    "to the job": lambda job, number: os.kill(job.child, number),
}


@pytest.mark.parametrize("sender", SENDERS)
@pytest.mark.parametrize("own_group", ["", "import os; os.getpgrp() == os.getpid() or os.setpgrp()"])
def test_each_signal_arrives_once(sender, own_group, tmp_path):
    if own_group and sender == "to each process":
        pytest.skip("it cannot be told from a signal to the group, which the job has left")
    numbers = [signal.SIGUSR1, signal.SIGINT, signal.SIGTERM, signal.SIGWINCH]
    with started(tmp_path, start=own_group) as job:
        for count, number in enumerate(numbers, 1):
            SENDERS[sender](job, number)
            until(lambda count=count: len(job.output.split()) >= count)
        time.sleep(0.3)
        finish(job)
    assert list(map(int, job.output.split())) == numbers


@pytest.mark.parametrize("sender", ["to run", "to the group", "to the job"])
def test_stopping_and_continuing(sender, tmp_path):
    with started(tmp_path) as job:
        SENDERS[sender](job, signal.SIGSTOP)
        until(lambda: state_of(job.child) == state_of(job.process.pid) == "T")
        SENDERS[sender](job, signal.SIGCONT)
        until(lambda: "T" not in (state_of(job.child), state_of(job.process.pid)))
        time.sleep(0.3)
        finish(job)
    assert job.output.split() == [str(int(signal.SIGCONT))]


@pytest.mark.parametrize("sender", ["to run", "to the group", "to the job"])
def test_sigkill_leaves_nothing_behind(sender, tmp_path):
    with started(tmp_path) as job:
        assert len(job.processes()) == 4 and list(job.temporary.glob("torchguard*"))
        SENDERS[sender](job, signal.SIGKILL)
        assert job.process.wait(30) == -signal.SIGKILL
        until(lambda: not job.processes() and not list(job.temporary.glob("torchguard*")), seconds=10)


@pytest.mark.slow
def test_the_job_goes_on_without_its_helpers_and_still_gets_its_outcome(tmp_path):
    with started(tmp_path, start="import torch") as job:
        for helper in set(job.processes()) - {job.process.pid, job.child}:
            os.kill(helper, signal.SIGKILL)
        job.process.send_signal(signal.SIGUSR1)
        until(lambda: job.output)
        finish(job)
        assert job.report()["outcome"] == "finished" and job.output.split() == [str(int(signal.SIGUSR1))]


@pytest.mark.slow
def test_the_job_goes_on_if_no_record_can_be_written(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        import torch
        print(sum(torch.utils.data.DataLoader(range(4))).item())
    """
    finished = subprocess.run([*RUN, script(tmp_path, code)], capture_output=True, text=True, env=ENVIRONMENT)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "6\n", "")


def test_a_pipe_that_the_job_closes_is_closed(tmp_path):
    path = script(tmp_path, "import os, sys; os.close(1); sys.stdin.read(); os._exit(0)")
    with subprocess.Popen([*RUN, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        assert select.select([process.stdout], [], [], 30)[0] and process.stdout.read() == b""
        assert process.poll() is None


def test_a_debugger_ctrl_z_and_ctrl_c_in_a_terminal(tmp_path):
    code = """
        import time
        import pdb; pdb.Pdb(nosigint=True).set_trace()
        try:
            print("sleep" + "ing"); time.sleep(99)
        except KeyboardInterrupt:
            time.sleep(0.5); raise SystemExit(7)
    """
    shell, terminal = pty.fork()
    if not shell:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvpe("bash", ["bash", "--norc", "-i"], {**ENVIRONMENT, "HISTFILE": os.devnull})

    def answer(typed, expected):
        os.write(terminal, typed.encode())
        seen = b""
        while expected.encode() not in seen:
            assert select.select([terminal], [], [], 30)[0], seen
            seen += os.read(terminal, 4096)

    try:
        answer(f"{' '.join(RUN)} {script(tmp_path, code)}\n", "(Pdb)")
        answer("p 6 * 7\n", "42")
        answer("\x1a", "Stopped")
        answer("fg\n", "script.py")
        answer("c\n", "sleeping")
        os.write(terminal, b"\x03")
        answer("echo status=$?\n", "status=7")
    finally:
        os.kill(shell, signal.SIGHUP)
        os.close(terminal)
        os.waitpid(shell, 0)


OWN_HANDLERS = """
    import faulthandler, multiprocessing, os, signal, sys, torch

    def child():
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start(); process.join()
    faulthandler.register(signal.SIGTERM, sys.stdout, all_threads=False, chain=True)
    os.kill(os.getpid(), signal.SIGTERM)
    print(process.exitcode, flush=True)
    faulthandler.enable(sys.stdout, all_threads=False)
    os.abort()
"""


@pytest.mark.slow
def test_the_programs_own_handlers_work_as_without_it(tmp_path):
    path = script(tmp_path, OWN_HANDLERS)
    plain, guarded = (
        subprocess.run([*start, path], capture_output=True, text=True, env=ENVIRONMENT)
        for start in ([sys.executable], RUN)
    )
    assert plain.stdout.count("handled") == 2 and "Fatal Python error" in plain.stdout
    assert (guarded.returncode, guarded.stdout) == (plain.returncode, plain.stdout)


@pytest.mark.slow
def test_asking_for_the_stack_interrupts_no_call(tmp_path):
    code = "import ctypes, torch\nprint('left:', ctypes.PyDLL(None).sleep(5))"
    with Job(tmp_path, code, "--stall", "2") as job:
        assert job.process.wait(60) == 0
    assert "left: 0" in job.output and "holds the GIL at train.py:2" in job.output


@pytest.mark.slow
@pytest.mark.parametrize("start, added", [([sys.executable], 0), (RUN, 1)])
def test_only_run_adds_a_thread(start, added, tmp_path):
    code = """
        import os, torch, torchguard
        torchguard.enable()
        print(len(os.listdir("/proc/self/task")))
    """
    commands = (
        [sys.executable, script(tmp_path, code.replace("torchguard.enable()", ""), "plain.py")],
        [*start, script(tmp_path, code)],
    )
    plain, guarded = (int(subprocess.check_output(command, env=ENVIRONMENT)) for command in commands)
    assert guarded - plain == added


def test_a_stream_of_signals_is_passed_on_whole_and_does_not_keep_run_alive(tmp_path):
    with started(tmp_path) as job:
        for _ in range(10):
            job.process.send_signal(signal.SIGUSR1)
            time.sleep(0.03)
        until(lambda: len(job.output.split()) >= 7)  # as without `run`, a busy machine merges some
        until(lambda: job.process.send_signal(signal.SIGHUP) or job.process.poll(), seconds=20)
        assert job.process.returncode == -signal.SIGHUP


UNDISTURBED = {
    "handlers": """
        from torchguard.runtime.signals import handler_for
        assert not any(map(handler_for, (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)))
        assert not faulthandler.is_enabled()
    """,
    "a later handler of SIGSEGV, as a Java VM has": """
        from torchguard.runtime.signals import handler_for
        signal.signal(signal.SIGSEGV, print)
        before = handler_for(signal.SIGSEGV).value
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        torch.distributed.destroy_process_group()
        if not os.fork():
            os._exit(handler_for(signal.SIGSEGV).value != before)
        assert handler_for(signal.SIGSEGV).value == before and os.wait()[1] == 0
    """,
    "mocks": """
        with mock.patch("builtins.open") as one, mock.patch("os.replace") as two, mock.patch("json.dumps") as three:
            time.sleep(1.5)
        assert not (one.called or two.called or three.called)
    """,
    "an error's own code": """
        class Loud(Exception):
            __str__ = lambda _: os._exit(9)
        try:
            raise Loud()
        except Loud:
            time.sleep(1.5)
    """,
}


@since(2, 4)
@pytest.mark.slow
@pytest.mark.parametrize("name", UNDISTURBED)
def test_what_the_thread_and_the_handlers_leave_alone(name, tmp_path):
    start = "import faulthandler, os, signal, time\nfrom unittest import mock\nimport torch\n"
    with Job(tmp_path, UNDISTURBED[name], start=start) as job:
        assert (job.process.wait(60), job.output) == (0, "")


def test_the_group_is_stopped_and_only_run_is_continued(tmp_path):
    with started(tmp_path) as job:
        os.killpg(job.process.pid, signal.SIGSTOP)
        until(lambda: state_of(job.child) == state_of(job.process.pid) == "T")
        job.process.send_signal(signal.SIGCONT)
        until(lambda: job.output)
        os.killpg(job.process.pid, signal.SIGUSR1)
        time.sleep(3)
        finish(job)
    assert list(map(int, job.output.split())) == [signal.SIGCONT, signal.SIGUSR1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "work, is_asked",
    [
        ("ctypes.PyDLL(None).sleep(4)", True),
        ("sys.setswitchinterval(3); spin()", False),
        ("sys.setswitchinterval(0.02); list(ThreadPoolExecutor(96).map(spin, range(96)))", False),
    ],
)
def test_stacks_are_not_read_without_the_gil_while_python_code_runs(work, is_asked, tmp_path):
    code = f"""
        import ctypes, glob, os, sys, time, torch
        from concurrent.futures import ThreadPoolExecutor
        time.sleep(0.5)
        end = time.time() + 5
        def spin(*_):
            while time.time() < end: pass
        {work}
        (dumps,) = glob.glob(os.environ["TMPDIR"] + "/torchguard-*/*.txt")
        print(os.path.getsize(dumps) > 0)
    """
    with Job(tmp_path, code) as job:
        assert (job.process.wait(60), job.output) == (0, f"{is_asked}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "end, kind", [("raise ValueError('real')", "ValueError"), ("raise SystemExit(3)", "SystemExit")]
)
def test_the_program_clears_its_temporary_folder(end, kind, tmp_path):
    code = f"""
        import os, shutil, time, torch
        time.sleep(1)
        shutil.rmtree(os.environ["TMPDIR"])
        for batch in torch.utils.data.DataLoader(range(30)):
            time.sleep(0.1)
        {end}
    """
    with Job(tmp_path, code, "--stall", "2") as job:
        assert job.process.wait(60) and "torchguard" not in job.output
        assert (job.report()["outcome"], job.report()["failure"]["type"]) == ("failed", kind)


@since(2, 4)
@pytest.mark.slow
def test_reading_the_flight_recorder_imports_nothing(tmp_path):
    code = """
        import sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        before = set(sys.modules)
        time.sleep(4)
        print(sorted(set(sys.modules) - before))
    """
    with Job(tmp_path, code) as job:
        assert job.process.wait(60) == 0 and "[]" in job.output.splitlines()
