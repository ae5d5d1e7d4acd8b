"""Real jobs that hang or are killed, and slow ones that only look so."""

import os
import signal
import stat
import sys
import time

import pytest

from ..support import RELEASE, since
from .jobs import DDP, Job, assert_says, free_port, torchrun, until

pytestmark = pytest.mark.slow
WITH_A_RECORDER = since(2, 11)

UNEVEN = """
    for batch in DataLoader(range({short} if rank == 1 else 41)):
        if batch == 39:
            arrive()
        step()
    os.mkfifo(f"last{{rank}}.pt")
    torch.save({{}}, f"last{{rank}}.pt")
"""


@since(2, 4)
def test_uneven_batches_and_a_rank_that_holds_the_gil(tmp_path):
    with Job(tmp_path, UNEVEN.format(short=40), *torchrun(3), start=DDP) as job:
        job.wait_until_stuck(3)
        assert "torchguard" not in job.output  # until the end, it could be a slow save
        steps = {each["name"]: each["steps"] for each in job.report()["progress"]["processes"]}
        assert steps == {"the launcher": 0, "rank 0": 40, "rank 1": 40, "rank 2": 40}
        verdict = job.verdict(signal.SIGTERM)
        assert {job.report(label)["outcome"] for label in ("", ".rank0", ".rank1")} == {"terminated"}
        assert not job.processes() and not list(job.temporary.glob("torchguard*"))
    assert_says(
        verdict, "no progress for", "when SIGTERM ended it", "ranks 0, 2", "holds the GIL at train.py:24, torch.save"
    )
    if RELEASE >= (2, 11):
        assert_says(
            verdict,
            "ranks 0, 2 in all_reduce of step 41, at train.py:13, model(",
            "rank 1 never entered it. Its loader ran out after 40 batches.",
            "different numbers of batches",
        )


@WITH_A_RECORDER
def test_a_rank_that_runs_out_and_leaves(tmp_path):
    code = """
        for epoch in range(2):
            for batch in DataLoader(range(5 - rank)):
                step()
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP) as job:
        assert_says(job.verdict(), "rank 0", "in all_reduce of step 9", "ran out after 4 batches", "different numbers")


@WITH_A_RECORDER
def test_calls_that_cannot_match_are_told_while_the_job_runs(tmp_path):
    code = """
        step()
        if rank == 0:
            dist.all_reduce(torch.ones(3))
        dist.barrier()
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP) as job:
        until(lambda: "cannot go on" in job.output)
        time.sleep(2)
        assert job.process.poll() is None and job.output.count("cannot go on") == 1
        verdict = job.verdict(signal.SIGTERM)
    assert_says(verdict, "rank 0 in all_reduce after 1 step, at train.py:21", "rank 1 in barrier", "cannot match")


@WITH_A_RECORDER
def test_sizes_that_differ_although_gloo_aborts(tmp_path):
    code = """
        rows = torch.ones(5 - 2 * rank, 2)
        dist.all_gather([torch.empty_like(rows) for _ in range(2)], rows)
        dist.barrier()
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP) as job:
        assert_says(job.verdict(), "SIGABRT", "float32[5, 2] (10 elements)", "float32[3, 2] (6 elements)", "same size")


@WITH_A_RECORDER
def test_an_error_hidden_by_a_finally_and_a_timeout(tmp_path):
    code = """
        cleanup = dist.new_group(timeout=datetime.timedelta(seconds=300))
        try:
            step()
            {0: 0}[rank]
            step()
        finally:
            if rank == 1:
                dist.barrier(cleanup)
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP, TIMEOUT="8") as job:
        verdict = job.verdict()
    assert_says(
        verdict, "rank 0 timed out", "It is handling KeyError: 1 It was raised at train.py:22", "error of rank 1"
    )


@since(2, 4)
def test_a_killed_rank_with_its_growth(tmp_path):
    code = """
        kept = []
        for count in range(99):
            kept.append(torch.ones(2**20 * rank))
            if (rank, count) == (1, 30):
                os.kill(os.getpid(), signal.SIGKILL)
            step()
            time.sleep(0.1)
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP) as job:
        verdict = job.verdict()
        assert job.report()["failure"]["type"] == job.report(".rank1")["failure"]["type"] == "SIGKILL"
    assert_says(verdict, "rank 1 died of SIGKILL after 30 steps", "MiB a step", "/dev/shm held", "counted no kill")
    assert 3.5 < float(verdict.partition("growing by ")[2].split()[0]) < 4.5 and "out of memory" not in verdict


@since(2, 4)
def test_the_jobs_file_has_the_failure_of_the_first_rank(tmp_path):
    code = """
        try:
            for labels in DataLoader([0, 1, 1, 7 * rank, 0]):
                torch.nn.functional.cross_entropy(torch.zeros(1, 2), labels)
                step()
        finally:
            dist.destroy_process_group()
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP) as job:
        assert_says(job.verdict(), "rank 1 failed after 3 steps with InvalidInputError")
        failure = job.report()["failure"]
    assert (failure["type"], failure["samples"], failure["rank"]) == ("InvalidInputError", [3], 1)


@WITH_A_RECORDER
def test_two_machines_share_what_they_know(tmp_path):
    port = free_port()
    launch = [torchrun(1, "--nnodes=2", f"--node-rank={node}", port=port) for node in range(2)]
    with Job(tmp_path, UNEVEN.format(short=40), *launch[0], start=DDP, name="a") as one:
        with Job(tmp_path, None, *launch[1], name="b") as other:
            one.wait_until_stuck(2)
            for job in (one, other):  # the store goes with the first
                job.process.terminate()
                job.process.wait(60)
                assert_says(job.output, "in all_reduce of step 41", "rank 1 never entered it", "train.py:24")


@WITH_A_RECORDER
def test_a_slow_but_correct_job_hears_nothing_unless_it_asks(tmp_path):
    code = """
        with model.join():
            for batch in DataLoader(range(2 + rank)):
                step()
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
        groups = [dist.new_group(), dist.new_group()]
        work = dist.all_reduce(torch.ones(4), group=groups[rank], async_op=True)
        time.sleep(5)
        dist.all_reduce(torch.ones(4), group=groups[1 - rank])
        work.wait()
        time.sleep(5 * rank)
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when Python exits
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP) as job:
        assert job.process.wait(120) == 0 and "torchguard" not in job.output, job.output
    with Job(tmp_path, None, "--stall", "3", *torchrun(2), name="asked") as job:
        assert job.process.wait(120) == 0 and job.report()["verdict"] is None
    assert_says(job.output, "has made no progress", "rank 0 in barrier", "is idle at train.py:28, time.sleep(5 * rank)")
    assert "cannot" not in job.output and "same order" not in job.output


LOADER = """
import ctypes, os, resource, signal, sys, threading, time
import torch
from torch.utils.data import DataLoader, Subset

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == 37:
            open("arrived", "w").close()
            trouble()
        return torch.ones(8)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stuck_worker_with_its_sample(number, tmp_path):
    code = """
        trouble = lambda: time.sleep(999)
        for batch in DataLoader(Subset(Data(), range(1, 200)), 4, num_workers=2):
            pass
    """
    with Job(tmp_path, code, "--", start=LOADER, SECRET="hunter2") as job:
        job.wait_until_stuck()
        files = job.own_files()
        assert {stat.S_IMODE(each.stat().st_mode) for each in (*files, files[0].parent)} == {0o600, 0o700}
        assert not any(b"hunter2" in each.read_bytes() for each in files if each.is_file())
        os.killpg(job.process.pid, number)
        verdict = job.verdict()
    assert_says(verdict, "waits for a batch at train.py:16", "worker 1 is idle, loading dataset[37], at train.py:15")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_crashes(method, tmp_path):
    code = f"""
        def trouble():
            time.sleep(1); ctypes.string_at(0)
        if __name__ == "__main__":
            list(DataLoader(Data(), 8, shuffle=True, num_workers=1, multiprocessing_context={method!r}))
    """
    with Job(tmp_path, code, start=LOADER) as job:
        verdict = job.verdict()
        assert job.report()["failure"]["samples"] == [37]
    assert_says(verdict, "worker 0 died of SIGSEGV, loading dataset[37], at train.py:16", "failed as a consequence")


def test_a_program_that_survives_its_workers_crash_hears_nothing(tmp_path):
    code = """
        trouble = lambda: time.sleep(1) or ctypes.string_at(0)  # torch may hang if it is busy at that moment
        try:
            list(DataLoader(Data(), 8, num_workers=1))
        except (RuntimeError, OSError, EOFError):
            print("went on")
    """
    with Job(tmp_path, code, start=LOADER) as job:
        assert job.process.wait(120) == 0 and "went on" in job.output and "torchguard:" not in job.output


@pytest.mark.parametrize("timeout", [0, 5])
def test_a_batch_lost_for_lack_of_shared_memory(timeout, tmp_path):
    code = f"""
        limit = lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))
        list(DataLoader([torch.ones(2**18)], num_workers=1, collate_fn=list, worker_init_fn=limit, timeout={timeout}))
    """
    with Job(tmp_path, code, start=LOADER) as job:
        until(lambda: timeout or "cannot go on" in job.output)
        assert_says(job.verdict(None if timeout else signal.SIGTERM), "worker 0 could not put a batch in shared memory")
        assert ("cannot go on" in job.output) == (not timeout)  # with one, the program may catch the error and go on


@since(2, 4)
def test_sigterm_in_a_healthy_run_with_two_optimizers(tmp_path):
    code = """
        optimizers = [torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1) for _ in range(2)]
        for _ in range(30):
            [optimizer.step() for optimizer in optimizers]
        time.sleep(1); os.kill(os.getpid(), signal.SIGTERM)
    """
    with Job(tmp_path, code, start=LOADER) as job:
        assert_says(job.verdict(), "SIGTERM ended the job while it was making progress", "30 steps", "train.py:18")


def test_an_ordinary_error_or_ctrl_c_in_one_process_needs_no_verdict(tmp_path):
    for name, end in [("error", "1 / 0"), ("interrupted", "os.kill(os.getpid(), signal.SIGINT); time.sleep(9)")]:
        with Job(tmp_path, f"list(DataLoader([1], num_workers=1)); {end}", start=LOADER, name=name) as job:
            assert job.process.wait(120) and "Traceback" in job.output and "torchguard:" not in job.output


def test_a_batch_that_is_lost_for_another_reason_is_not_blamed_on_shared_memory(tmp_path):
    with Job(tmp_path, "list(DataLoader([1], num_workers=1, collate_fn=lambda _: lambda: 0))", start=LOADER) as job:
        until(lambda: "cannot go on" in job.output)
        verdict = job.verdict(signal.SIGTERM)
    assert "could not hand over a batch" in verdict and "pickle" in verdict and "shared memory" not in verdict


@WITH_A_RECORDER
def test_an_abort_in_the_background_still_ends_the_rank_at_once(tmp_path):
    code = """
        dist.all_reduce(torch.ones(10 + 990 * rank), async_op=True)
        time.sleep(2)
        arrive()
    """
    with Job(tmp_path, code, *torchrun(2), start=DDP) as job:
        assert "died" in job.verdict() and not (tmp_path / "arrived0").exists()


def test_a_lost_batch_that_nobody_wanted_is_forgotten_in_the_next_pass(tmp_path):
    code = """
        def collate(batch):
            if batch == [1] and not os.path.exists("arrived"):
                return open("arrived", "w")
            time.sleep(4 * (batch == [1]))
        loader = DataLoader([0, 1], num_workers=1, collate_fn=collate, persistent_workers=True)
        next(iter(loader))
        time.sleep(1)
        list(loader)
    """
    if RELEASE < (1, 7):
        pytest.skip("no persistent workers")
    with Job(tmp_path, code, start=LOADER) as job:
        assert job.process.wait(120) == 0 and "pickle" in job.output and "torchguard:" not in job.output


@pytest.mark.parametrize("end, is_blamed", [("sys.exit('too few')", False), ("os.kill(os.getpid(), 15)", True)])
def test_a_helper_that_was_killed_is_named_only_if_its_parent_did_not_end_by_itself(end, is_blamed, tmp_path):
    code = f"""
        helper = torch.multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])
        helper.start(); time.sleep(1); helper.kill(); time.sleep(1)
        {end}
    """
    with Job(tmp_path, code, start=LOADER) as job:
        assert job.process.wait(120) and ("died of SIGKILL" in job.output) == is_blamed
        assert is_blamed or job.report()["failure"]["message"] == "too few"


def test_an_ignored_signal_changes_nothing_and_a_worker_may_be_stuck_before_its_first_sample(tmp_path):
    code = """
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.killpg(0, signal.SIGHUP)
        list(DataLoader([1], num_workers=1, worker_init_fn=lambda _: time.sleep(99), timeout=4))
    """
    with Job(tmp_path, code, start=LOADER) as job:
        assert_says(job.verdict(), "the program timed out", "worker 0 is idle at train.py:17")
        assert job.report()["outcome"] == "failed"


def test_a_crash_just_after_a_pause_has_its_own_line_and_sample(tmp_path):
    code = "time.sleep(3); trouble = lambda: ctypes.string_at(0)\nlist(DataLoader(Data(), 8))"
    with Job(tmp_path, code, start=LOADER) as job:
        assert_says(job.verdict(), "the program died of SIGSEGV after 4 batches, loading dataset[37], at train.py:14")


@since(2, 4)
def test_a_shell_that_hides_the_status_does_not_hide_the_verdict(tmp_path):
    command = " ".join([sys.executable, *torchrun(2), "$0 | cat"])
    with Job(tmp_path, "1 / (1 - rank); step()", "sh", "-c", command, start=DDP) as job:
        assert "rank 1 failed" in job.verdict() and job.report()["outcome"] == "finished"
