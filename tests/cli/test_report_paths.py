"""Which files `--report-file` writes, and which it leaves alone."""

import json
import os
import stat
import subprocess
import sys

import pytest

import torchguard
from torchguard.cli.run import report_file, tasks

from ..support import ROOT, python, script, since

OLD_REPORT = json.dumps({**torchguard.Report().as_dict(), "rank": None})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI", "PET_", "RANK", "GROUP_")):
            monkeypatch.delenv(name)


def put(name, text=OLD_REPORT):
    with open(name, "w") as file:
        file.write(text)


def read(name):
    with open(name) as file:
        return file.read()


def files():
    return sorted(os.listdir())


def run(command="train.py", rank=None, **variables):
    """What `torchguard run` and then the program do to the folder."""
    given = os.path.abspath("r.json")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        task = tasks.find(command.split())
        report_file.prepare(given, task)
        path = report_file.path_for(given, task, rank, is_first=True)
        report_file.write(path, given, {**json.loads(OLD_REPORT), "outcome": "finished", "task": task})
    return os.path.basename(path)


@pytest.mark.parametrize("name", ["r.json", "r.rank1.json", "r.process7.json"])
@pytest.mark.parametrize("text", ["print(1)", "7", '{"version": 1}', '{"outcome": "finished", "loss": 1}', "{" * 9999])
def test_what_is_not_a_report_is_an_error_and_nothing_is_removed(name, text):
    put("r.rank0.json")
    put(name, text)
    with pytest.raises(OSError, match="other than a torchguard report"):
        run()
    assert read(name) == text and files() == sorted([name, "r.rank0.json"])


@pytest.mark.parametrize("text", ["", OLD_REPORT])
def test_a_report_or_an_empty_file_is_replaced(text):
    put("r.json", text)
    assert "finished" in read(run())


def test_only_an_earlier_runs_reports_are_removed():
    for name in ("rank1", "process7", "task2", "task2.process7", "node1", "node-a-b-7", "best", "rank1.old"):
        put(f"r.{name}.json")
    put("r.task3.json", "the user's")
    run()
    assert files() == ["r.best.json", "r.json", "r.rank1.old.json", "r.task3.json"]


def test_what_the_program_has_put_there_stays(capsys):
    put("r.json", "results")
    report_file.write("r.json", "r.json", {})
    assert read("r.json") == "results" and "cannot write the report" in capsys.readouterr().err


@pytest.mark.parametrize("is_dangling", [False, True])
def test_it_writes_through_a_link(is_dangling):
    os.mkdir("logs")
    os.symlink("logs/run.json", "r.json")
    if not is_dangling:
        put("logs/run.json")
    run()
    assert os.path.islink("r.json") and "finished" in read("logs/run.json")


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o440])
@pytest.mark.parametrize("name, rank", [("r.json", None), ("r.rank0.json", 0), ("r.json", 0)])
def test_the_mode_is_kept(name, rank, mode):
    put(name)
    os.chmod(name, mode)
    report_file.prepare(os.path.abspath("r.json"), None)  # a run that dies at once
    assert not os.path.exists(name) or not read(name)
    assert stat.S_IMODE(os.stat(run(rank=rank)).st_mode) == mode


def test_a_pipe_is_refused_without_blocking():
    os.mkfifo("r.json")
    with pytest.raises(OSError, match="a pipe"):
        run()
    assert stat.S_ISFIFO(os.stat("r.json").st_mode)


JOBS = {
    "srun": ("task", lambda at, of: run(SLURM_PROCID=at, SLURM_NTASKS=of, SLURM_JOB_ID=5, SLURM_STEP_ID=0)),
    "OpenMPI": ("task", lambda at, of: run(OMPI_COMM_WORLD_RANK=at, OMPI_COMM_WORLD_SIZE=of, SLURM_PROCID=0)),
    "MPICH": ("task", lambda at, of: run(PMI_RANK=at, PMI_SIZE=of)),
    "RANK": ("rank", lambda at, of: run(rank=at, RANK=at, WORLD_SIZE=of, SLURM_PROCID=0, SLURM_NTASKS=2)),
    "agents": ("node", lambda at, of: run(f"bin/torchrun --nnodes={of} --node_rank {at} train.py")),
    "their variables": ("node", lambda at, of: run("torchrun a.py", PET_NNODES=of, PET_NODE_RANK=at, RANK=at)),
    "accelerate": ("node", lambda at, of: run(f"accelerate launch --num_machines {of} --machine_rank {at} a.py")),
    "agents under srun": (
        "task",
        lambda at, of: run(f"torchrun --nnodes {of} --node-rank 0 a.py", SLURM_PROCID=at, SLURM_NTASKS=of),
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_each_task_has_a_file_which_only_a_later_job_removes(job):
    kind, start = JOBS[job]
    for count in (3, 2):
        for index in reversed(range(count)):
            start(index, count)
        assert files() == [f"r.{kind}{index}.json" for index in range(count)]


def test_a_task_leaves_the_ranks_of_its_sibling_but_not_those_of_the_last_job():
    for job, task, left in [(5, 1, [1]), (5, 0, [0, 1]), (6, 0, [0])]:
        run(rank=task, SLURM_PROCID=task, SLURM_NTASKS=2, SLURM_JOB_ID=job, SLURM_STEP_ID=0)
        assert files() == [f"r.rank{rank}.json" for rank in left]


def test_separate_torchruns_in_the_tasks_of_one_job():
    assert run(rank=0, SLURM_PROCID=1, SLURM_NTASKS=2, GROUP_WORLD_SIZE=1) == "r.task1.rank0.json"


def test_an_agent_with_no_node_rank_leaves_only_a_living_agents_file(monkeypatch):
    command = "torchrun --nnodes 2 --node-rank 0 --rdzv-backend c10d a.py"
    gone = subprocess.Popen(["true"])
    gone.wait()
    names = []
    for process in (gone.pid, os.getppid(), os.getpid()):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda process=process: process)
            names.append(run(command))
    assert files() == sorted(names[1:])


@pytest.mark.parametrize(
    "command, variables",
    [
        ("a.py", {"SLURM_PROCID": 0, "SLURM_NTASKS": 1}),
        ("a.py", {"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_JOB_ID": 5}),
        ("a.py", {"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 1}),
        ("a.py", {"SLURM_PROCID": 0}),
        ("a.py", {"PMI_RANK": 0, "PMI_SIZE": 1, "PMIX_RANK": 0}),
        ("torchrun --nnodes 1 a.py --nnodes 2", {}),
        ("python -m graphs --nnodes 2", {}),
    ],
)
def test_a_task_that_is_alone_keeps_the_plain_name(command, variables):
    assert run(command, **variables) == "r.json"


RUN = ("-m", "torchguard", "run", "--report-file")


@pytest.mark.slow
def test_the_script_is_not_taken_for_the_report(tmp_path):
    script(tmp_path, "print('trained')", "train.py")
    finished = python(*RUN, "train.py", "train.py")
    assert (finished.returncode, finished.stdout, read("train.py")) == (2, "", "print('trained')")


@pytest.mark.slow
def test_the_programs_output_is_not_replaced(tmp_path):
    with open("r.json", "w") as output:
        command = [sys.executable, *RUN, "r.json", script(tmp_path, "")]
        variables = {**os.environ, "PYTHONPATH": str(ROOT)}
        finished = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, env=variables)
    assert finished.returncode == 2 and b"where the program's output goes" in finished.stderr


@pytest.mark.slow
def test_a_tasks_failure_outlasts_a_sibling_that_starts_later(tmp_path):
    path = script(tmp_path, "import os, torch; 1 / (1 - int(os.environ['SLURM_PROCID']))")
    for task in "10":
        python(*RUN, "r.json", path, SLURM_PROCID=task, SLURM_NTASKS="2")
    assert [json.loads(read(f"r.task{task}.json"))["outcome"] for task in "01"] == ["finished", "failed"]


@since(2, 4)
@pytest.mark.slow
def test_tasks_and_agents_that_start_below_run(tmp_path):
    code = f"""
        PMI_RANK=1 PMI_SIZE=2 {sys.executable} -c 'import torch'
        {sys.executable} -m torch.distributed.run --nnodes 2 --node-rank 1 --help
    """
    python(*RUN, "r.json", "sh", script(tmp_path, code, "job.sh"))
    assert files() == ["job.sh", "r.json", "r.node1.json", "r.task1.json"]
