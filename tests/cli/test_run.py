"""`torchguard run` and `torchguard rules`."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import torchguard
from torchguard import rules

from ..support import RELEASE, ROOT, python, script

pytestmark = pytest.mark.slow

IS_GUARDED = """
    def is_guarded(*_):
        import torch
        try:
            torch.nn.functional.cross_entropy(torch.zeros(1, 3), torch.tensor([7]))
        except IndexError as error:
            return type(error).__name__ == "InvalidInputError"
"""


def cli(*arguments, **options):
    return python("-m", "torchguard", *arguments, **options)


def test_help_and_version():
    assert cli("--version").stdout == f"torchguard {torchguard.__version__}\n"
    assert all(command in cli("--help").stdout for command in ("run", "rules", "doctor"))
    assert "--locate" in cli("run", "--help").stdout
    assert cli().returncode == 2


@pytest.mark.parametrize("form", [["job/script.py"], ["-m", "job.script"]])
def test_the_script_sees_what_python_would_show_it(form, tmp_path):
    code = """
        import json, sys
        print(json.dumps([sys.argv, __name__, __file__, sys.path, "torch" in sys.modules]))
        sys.exit(17)
    """
    script(tmp_path, code, "job/script.py")
    arguments = [*form, "--strict", "-m", "--", "--help", "a b"]
    guarded, plain = cli("run", "--report", *arguments, cwd=tmp_path), python(*arguments, cwd=tmp_path, fresh=True)
    assert json.loads(guarded.stdout) == json.loads(plain.stdout)
    assert guarded.returncode == plain.returncode == 17


def test_signals_reach_the_script(tmp_path):
    path = script(tmp_path, "import time; print(flush=True); time.sleep(60)")
    command = [sys.executable, "-m", "torchguard", "run", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(20) == -signal.SIGTERM


def test_children_and_spawned_workers_are_guarded(tmp_path):
    main = """
    if __name__ == "__main__":
        import subprocess, sys, torch
        print(is_guarded(), flush=True)
        child = "import sys, script; print('torch' in sys.modules, script.is_guarded())"
        subprocess.run([sys.executable, "-c", child], check=True)
        print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=is_guarded, multiprocessing_context="spawn"))
    """
    script(tmp_path, IS_GUARDED + main)
    assert cli("run", "script.py", cwd=tmp_path).stdout.split() == ["True", "False", "True", "True"]
    assert python("script.py", cwd=tmp_path).stdout.split() == ["False"] * 4


def test_an_existing_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "MARK = 'mine'", "site/sitecustomize.py")
    path = script(tmp_path, IS_GUARDED + "    import sys; print(sys.modules['sitecustomize'].MARK, is_guarded())")
    assert cli("run", path, PYTHONPATH=str(tmp_path / "site")).stdout.split() == ["mine", "True"]


@pytest.mark.parametrize("first_use", ["torchguard.enable()", "torchguard.guard()"])
def test_a_script_that_uses_torchguard_before_torch(first_use, tmp_path):
    path = script(tmp_path, IS_GUARDED + f"    import torchguard; {first_use}; print(is_guarded())")
    finished = cli("run", path)
    assert (finished.stdout, finished.stderr) == ("True\n", "")


def test_options_reach_the_policy_and_the_report_is_printed(tmp_path):
    code = """
        import torch, torchguard
        torch.nn.functional.embedding(torch.tensor([0]), torch.zeros(1, 1))
        print(torchguard.state.policy.current().strict, *sorted(torchguard.state.policy.current().skip))
    """
    finished = cli("run", "--strict", "--skip", "distance,take", "--report", script(tmp_path, code), TORCHGUARD="1")
    assert finished.stdout.split() == ["True", "cdist", "pdist", "take"]
    assert finished.stderr.split()[-5:] == ["embedding", "1", "0", "0", "0"]


def test_pytest_as_a_module(tmp_path):
    script(tmp_path, IS_GUARDED + "    def test(): assert is_guarded()", "test_it.py")
    assert "1 passed" in cli("run", "-m", "pytest", "-q", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["missing.py"], "there is no script called 'missing.py'"),
        ([], "give a script"),
        (["--report-file", "no/such/folder/r.json", "setup.py"], "cannot write the report to 'no/such/folder/r.json'"),
        (["--report-file", "tests", "setup.py"], "it is a folder"),
        (["--skip", "nope", "setup.py"], "no rule or family called 'nope'. Families: losses"),
    ],
)
def test_a_mistake_gets_one_clear_line(arguments, complaint):
    finished = cli("run", *arguments, cwd=ROOT)
    assert finished.returncode == 2 and complaint in finished.stderr and finished.stderr.count("\n") == 1


@pytest.mark.cuda
@pytest.mark.parametrize("in_thread", [False, True])
def test_locate_with_no_change_to_the_script(in_thread, stand_in, tmp_path):
    code = f"""
        import threading, torch
        from tests.drygpu import controls
        def main():
            x, grid, block = torch.empty(3, device="cuda"), controls.Dim3(8, 8, 1), controls.Dim3(1, 1, 89)
            controls.launch(None, grid, block)
            x * 2
        threading.Thread(target=main).start() if {in_thread} else main()
    """
    script(tmp_path, code)
    located = cli("run", "--locate", "script.py", cwd=tmp_path).stderr
    assert "KernelError: main() launched" in located and "called  script.py:5, controls.launch" in located
    if not in_thread:
        plain = cli("run", "script.py", cwd=tmp_path)
        assert plain.returncode == 1 and "may be innocent" in plain.stderr and "KernelError" not in plain.stderr


def test_rules_lists_every_name_and_whether_it_is_active():
    rows = {name: state for _, name, state in (line.split(None, 2) for line in cli("rules").stdout.splitlines()[1:])}
    assert tuple(rows) == rules.NAMES
    assert rows["cross_entropy"] == "active"
    assert rows["gather"] == ("active" if RELEASE >= (2, 4) else "inactive: needs torch 2.4 or later")
    assert (rows["pdist"], rows["grid_sample"] == "active") == ("active", RELEASE < (2, 11))


@pytest.mark.parametrize("command", [["python", "script.py"], ["./job.sh"], ["pytest", "-qs", "test_it.py"]])
def test_any_command(command, tmp_path):
    script(tmp_path, IS_GUARDED + "    print(is_guarded())")
    script(tmp_path, "import script\ndef test(): pass", "test_it.py")
    script(tmp_path, "#!/bin/sh\npython script.py", "job.sh").chmod(0o755)
    (tmp_path / "pytest").mkdir()  # a folder of that name is not a program
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    assert cli("run", *command, cwd=tmp_path, PATH=path).stdout.split()[0] == "True"


def test_where_it_cannot_exec_ctrl_c_leaves_the_script_time_to_clean_up(tmp_path):
    code = """
        import time
        try:
            print(flush=True); time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(1); raise SystemExit(7)
    """
    waiting = (
        "import os, sys, torchguard.cli.run.command as run; sys.exit(run.wait_for(sys.argv[1:], dict(os.environ)))"
    )
    command = [sys.executable, "-c", waiting, sys.executable, script(tmp_path, code)]

    def own_console():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored

    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT, preexec_fn=own_console) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(20) == 7


ONE_REFUSAL = IS_GUARDED + "    is_guarded()\n"


def test_the_report_file_of_each_rank(tmp_path):
    path = script(tmp_path, ONE_REFUSAL + "    import os; os.chdir('/')")
    assert cli("run", "--report-file", "r.json", path, cwd=tmp_path).returncode == 0
    assert cli("run", "--report-file", "r.json", path, cwd=tmp_path, RANK="3").returncode == 0
    assert sorted(each.name for each in tmp_path.glob("r*")) == ["r.json", "r.rank3.json"]
    report = json.loads((tmp_path / "r.rank3.json").read_text())
    assert (report["version"], report["rank"], report["errors"]) == (1, 3, {"cross_entropy": 1})


@pytest.mark.parametrize(
    "then, status",
    [
        ("time.sleep(60)", -signal.SIGTERM),
        ("ctypes.CDLL(None).pause(); ctypes.CDLL(None).sleep(60)", -signal.SIGTERM),  # as in a sync for the GPU
        ("time.sleep(60)", 3),
    ],
)
def test_the_report_survives_sigterm_and_the_process_ends_as_it_would_have(then, status, tmp_path):
    own_handler = "assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(3)) is signal.SIG_DFL; " * (status == 3)
    path = script(
        tmp_path, ONE_REFUSAL + f"    import ctypes, signal, sys, time; {own_handler}print(flush=True); {then}"
    )
    command = [sys.executable, "-m", "torchguard", "run", "--report", "--report-file", tmp_path / "r.json", path]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.terminate()
        assert process.wait(20) == status and process.stderr.read().count("torchguard report") == 1
    assert json.loads((tmp_path / "r.json").read_text())["errors"] == {"cross_entropy": 1}


@pytest.mark.skipif(RELEASE < (2, 4), reason="needs torch 2.4")
def test_finite_with_no_change_to_the_script(tmp_path):
    path = script(tmp_path, "import torch\ntorch.zeros(1, requires_grad=True).log().backward()")
    assert "NonFiniteError: the loss is inf" in cli("run", "--finite", "step", path).stderr
    assert "log of 0" in cli("run", "--finite", "op", path).stderr


def test_signals_are_ignored_just_as_without_it():
    command = "sh", "-c", "grep SigIgn /proc/self/status"
    assert cli("run", *command).stdout == subprocess.run(command, capture_output=True, text=True).stdout != ""


@pytest.mark.parametrize(
    "then",
    [
        "print(flush=True); ctypes.PyDLL(None).pause(); ctypes.PyDLL(None).sleep(60)",
        "late = type('Late', (), {'__del__': lambda _, c=ctypes.CDLL(None): (c.write(1, b'\\n', 1), c.sleep(60))})()",
        "print(flush=True); os.write(2, b'x' * 2**20)",
    ],
    ids=["the GIL is held", "Python is shutting down", "stderr is full"],
)
def test_sigterm_ends_the_process_even_if_no_report_can_be_made(then, tmp_path):
    path = script(tmp_path, ONE_REFUSAL + f"    import ctypes, os; {then}")
    command = [sys.executable, "-m", "torchguard", "run", "--report", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.terminate()
        try:
            assert process.wait(30) == -signal.SIGTERM
        finally:
            process.kill()


def test_the_report_gives_the_program_no_child(tmp_path):
    path = script(tmp_path, "import os, torch\ntry: os.wait()\nexcept ChildProcessError: print('none')")
    assert cli("run", "--report", path, timeout=120).stdout == "none\n"


@pytest.mark.skipif(RELEASE < (2, 4), reason="needs torch 2.4")
def test_a_flag_holds_unless_the_script_passes_that_very_argument(tmp_path):
    code = """
        import torchguard
        def show():
            active = torchguard.state.policy.current()
            print(active.strict, *active.skip, active.wait, active.finite and active.finite.value, active.locate)
        torchguard.enable(); show()
        torchguard.enable(strict=False, finite=None); show()
        with torchguard.guard(skip="take", wait=True): show()
        torchguard.disable(); torchguard.enable(); show()
        torchguard.disable()
        with torchguard.skipping(): show()
    """
    flags = "--strict", "--skip", "put", "--no-wait", "--finite", "step", "--locate"
    assert cli("run", *flags, script(tmp_path, code)).stdout.splitlines() == [
        "True put False step True",
        "False put False None True",
        "True take True step True",
        "True put False step True",
        "True put False step False",
    ]


def test_the_report_covers_what_ran_before_and_after_the_scripts_own_enable(tmp_path):
    code = ONE_REFUSAL + "    import torchguard; torchguard.enable(); is_guarded(); torchguard.disable()"
    cli("run", "--report-file", "r.json", script(tmp_path, code), cwd=tmp_path)
    assert json.loads((tmp_path / "r.json").read_text())["errors"] == {"cross_entropy": 2}


@pytest.mark.parametrize("imports_torch", [True, False])
def test_a_child_python_without_wrapt_says_that_it_is_unguarded(imports_torch, tmp_path):
    script(tmp_path, "raise ImportError('No module named wrapt')", "other/wrapt.py")
    child = "import torch" if imports_torch else "import json"
    code = f"""
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += os.pathsep + {str(tmp_path / "other")!r}
        subprocess.run([sys.executable, "-c", {child!r}], check=True)
    """
    finished = cli("run", script(tmp_path, code))
    assert finished.returncode == 0 and finished.stderr.count("runs unguarded: No module named wrapt") == imports_torch


UNDISTURBED = {
    "a child is ended at once": """
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start(); child.terminate(); child.join()
            assert child.exitcode == -signal.SIGTERM
    """,
    "SIGTERM is blocked": """
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        os.kill(os.getpid(), signal.SIGTERM); time.sleep(1)
    """,
    "every thread is joined": """
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join()
    """,
}


@pytest.mark.parametrize("name", UNDISTURBED)
def test_the_report_disturbs_no_signal_or_thread(name, tmp_path):
    code = "import multiprocessing, os, signal, threading, time, torch" + textwrap.dedent(UNDISTURBED[name])
    path = script(tmp_path, code + "print('done')")
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # or a library's thread takes the signal
    assert cli("run", "--report", path, timeout=120, **one_thread).stdout == "done\n"
