"""Two gloo ranks on loopback."""

import socket

import pytest

from ..support import RELEASE, ROOT, python, since

pytestmark = [since(2, 4), pytest.mark.slow]
JOB = ROOT / "tests" / "distributed_job.py"


def torchrun(*arguments, launcher=()):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python(*launcher, "-m", "torch.distributed.run", *options, *arguments, timeout=240, GLOO_SOCKET_IFNAME="lo")


def test_a_correct_run_is_bit_identical_and_gains_no_collective():
    finished = torchrun(JOB, "compare")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("identical") == (6 if RELEASE >= (2, 9) else 4)


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=since(2, 9))])
def test_a_bad_label_names_its_rank_and_ends_the_job(wrapper):
    finished = torchrun(JOB, wrapper, launcher=["-m", "torchguard", "run"])
    assert finished.returncode != 0
    assert "InvalidInputError: cross_entropy: target[3] is 99" in finished.stderr
    assert "rank    1 of 2" in finished.stderr and "rank    0 of 2" not in finished.stderr


def test_the_recipe_skips_on_all_ranks_and_ends_with_identical_weights():
    finished = torchrun(ROOT / "examples" / "skip_batch_on_all_ranks.py")
    assert finished.returncode == 0, finished.stderr
    first, second = sorted(line for line in finished.stdout.splitlines() if line.startswith("rank"))
    assert "skipped [2]" in first and second == first.replace("rank 0", "rank 1")


def test_under_finite_every_rank_stops_at_the_same_step_and_none_skips_alone():
    finished = torchrun(JOB, "finite")
    assert finished.returncode == 0, finished.stderr
    wrappers = 3 if RELEASE >= (2, 9) else 2
    assert finished.stdout.count("stopped at step 2") == 2 * 2 * wrappers
    assert finished.stdout.count("rank 1 blames sqrt") == wrappers - 1
    assert finished.stdout.count("rank 0 blames   source  another rank") == wrappers - 1
    assert finished.stdout.count("must not skip alone") == 2


def test_with_flat_shards_the_rank_raises_at_once():
    finished = torchrun(ROOT / "tests" / "flat_shards_job.py")
    assert finished.returncode != 0 and finished.stdout.count("finished") == 2
    assert "NonFiniteError: a gradient is not finite at step 2, so AdamW did not step on this rank" in finished.stderr
    assert "rank 1 has taken step 1" in finished.stdout and "rank 1 has taken step 2" not in finished.stdout


def test_scan_works_with_ddp_and_refuses_a_collective():
    finished = torchrun(ROOT / "tests" / "scan_job.py")
    assert finished.returncode == 0, finished.stderr
    assert "rank 0 found ()" in finished.stdout and "rank 1 found (21,)" in finished.stdout
    assert finished.stdout.count("it makes a collective") == (4 if RELEASE >= (2, 9) else 2)
    assert finished.stdout.count("trained alike") == 2


def test_training_past_ddp_is_told_and_its_unused_parameters_are_named():
    finished = torchrun(ROOT / "tests" / "mistakes" / "ddp_job.py")
    assert finished.returncode == 0, finished.stderr
    said = dict(line.split(": ", 1) for line in finished.stdout.splitlines() if ": " in line)
    assert (said["right"], said["by hand"], said["bypassed"]) == ("{}", "{}", "{'ddp_bypassed': 1}")
    assert finished.stderr.count("Call the wrapper, `ddp`, for the forward pass") == 2
    assert "step: Net.spare.weight and Net.spare.bias If they are to be trained" in said["unused"]
    assert "step: Net.spare.weight and Net.spare.bias They were frozen after" in said["frozen"]
