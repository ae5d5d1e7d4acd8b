"""What no job on this machine can show: many ranks, NCCL's ways, a kill for lack of memory, a million steps."""

import signal

import pytest

from torchguard.cli.run.watcher import system, wording
from torchguard.cli.run.watcher.processes import MemoryHistory
from torchguard.cli.run.watcher.stalls import Stall
from torchguard.cli.run.watcher.status import ProcessStatus
from torchguard.cli.run.watcher.verdict import JobEnd, Received

from .jobs import assert_says

AT_BACKWARD, AT_SAVE = ["a.py:1, loss.backward()", True, False], ["a.py:9, save()", False, False]
IN_A_CALL = ["a.py:5, dist.all_reduce(x)", False, True]


def group(op="all_reduce", size=8, number=7, is_open=True, members="all", last=None, place=AT_BACKWARD):
    call = {"number": number, "op": op, "inputs": [[size]], "outputs": [[size]], "dtype": "Float", "is_open": is_open}
    return {"members": members, "last": last or number, "calls": [{**call, "place": place}]}


def rank(number, size=2, groups=None, **facts):
    facts = {"steps": 6, "quiet": 1800, "has_ever_moved": True, "place": AT_BACKWARD, **facts}
    return ProcessStatus(pid=100 + number, rank=number, size=size, job=1, collectives=groups or {"0": group()}, **facts)


def late(number, size=2, **facts):
    return rank(number, size, {"0": group(number=6, is_open=False)}, **{"place": AT_SAVE, **facts})


def verdict(ranks, status=-signal.SIGTERM):
    launcher = ProcessStatus(is_first=True, is_a_launcher=True, has_ended=True, status=status, trouble_at=50)
    return JobEnd(launcher, [launcher, *ranks], Received(signal.SIGTERM, 10) if status < 0 else None).verdict()


def test_512_ranks_fit_on_a_screen():
    words = verdict([late(300, 512) if number == 300 else rank(number, 512) for number in range(512)])
    assert_says(words, "for 30 minutes", "ranks 0-299, 301-511 in all_reduce of step 7", "rank 300 never entered it")
    assert len(words.splitlines()) == 3


def test_so_do_512_in_different_places():
    ranks = [late(number, 512, place=[f"a.py:{number}", False, False]) for number in range(1, 512)]
    lines = verdict([rank(0, 512), *ranks]).splitlines()
    assert len(lines) < 16 and "in all_reduce" in lines[1] and any("500 more lines" in line for line in lines)


def test_names_of_ranks():
    assert wording.ranks_named([3]) == "rank 3" and wording.ranks_named([5, 0, 1, 2, 6]) == "ranks 0-2, 5, 6"
    assert wording.ranks_named(range(0, 512, 8)) == "ranks 0, 8, 16, 24, 32, 40 and 58 more"


def test_a_host_that_ran_ahead_of_its_card_is_judged_by_its_oldest_collective():
    ahead = rank(0, groups={"0": group(last=900)}, place=["a.py:3, loss.item()", False, False])
    assert_says(verdict([ahead, late(1)]), "at a.py:1, loss.backward() It has gone on to a.py:3", "never entered it")


def test_ranks_that_the_watchdog_aborted_point_to_the_one_that_they_waited_for():
    aborted = rank(0, has_ended=True, status=-signal.SIGABRT, trouble_at=10)
    words = verdict([aborted, late(1, has_ended=True, status=-signal.SIGTERM, trouble_at=11)], status=1)
    assert_says(words, "no progress for 30 minutes when rank 0 died of SIGABRT", "rank 1 never entered it", "a.py:9")


def test_all_have_entered_alike():
    assert "none has finished" in verdict([rank(0), rank(1)])
    assert "none has finished" not in verdict([rank(0, 3), rank(1, 3)])
    assert "Nothing is known here of rank 2" in verdict([rank(0, 3), rank(1, 3)])


@pytest.mark.parametrize("place, is_blamed", [(IN_A_CALL, True), (AT_SAVE, False)])
def test_other_orders_are_blamed_only_on_ranks_that_are_blocked(place, is_blamed):
    ranks = [rank(number, groups={str(number): group(number=1)}, place=place) for number in range(2)]
    assert ("same order" in verdict(ranks)) == is_blamed and Stall(ranks).proof() is None


@pytest.mark.parametrize(
    "other, is_proof",
    [
        (group("broadcast"), True),
        (group(size=9), True),
        (group("allreduce_coalesced"), False),
        (group("coalesced", size=9), False),
        (group("broadcast", is_open=False), False),
        (group("broadcast", members=[1, 2]), False),
    ],
)
def test_what_proves_that_a_job_cannot_go_on(other, is_proof):
    assert (Stall([rank(0), rank(1, groups={"0": other})]).proof() is not None) == is_proof


@pytest.mark.parametrize("counted", [True, False, None])
def test_out_of_memory_is_said_only_if_the_kernel_counted_it(counted):
    killed = late(1, quiet=0, has_ended=True, status=-signal.SIGKILL, trouble_at=10, is_an_oom_kill=counted)
    words = verdict([rank(0, quiet=0), killed], status=1)
    assert ("out of memory" in words, "counted no kill" in words) == (counted is True, counted is False)


@pytest.mark.parametrize(
    "line, counter",
    [
        ("0::/slurm/job", "sys/fs/cgroup/slurm/job/memory.events"),
        ("0::/seen/from/outside", "sys/fs/cgroup/memory.events"),
        ("4:memory:/docker/a\n0::/", "sys/fs/cgroup/memory/docker/a/memory.oom_control"),
        ("0::/", "proc/vmstat"),
    ],
)
def test_where_the_kernel_counts_its_kills(line, counter, tmp_path):
    for name, text in [("proc/self/cgroup", line), ("proc/vmstat", "oom_kill 9"), (counter, "oom 5\noom_kill 2")]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert system.oom_kills(system.oom_counter(f"{tmp_path}/")) == 2


@pytest.mark.parametrize("leak", [0, 300])
def test_growth_over_a_million_steps_takes_no_room_and_ignores_jumps(leak):
    history = MemoryHistory()
    for step in range(0, 10**6, 100):
        history.add(step, leak * step + 10**9 * (step > 5000) + 10**10 * (step > 990_000))
    assert history.growth() == leak and len(history._readings) <= 32


@pytest.mark.parametrize("place, is_blamed", [(IN_A_CALL, True), (AT_SAVE, False)])
def test_a_handled_error_is_blamed_only_if_its_handler_waits_for_the_others(place, is_blamed):
    handling = {"text": "FileNotFoundError", "place": AT_SAVE, "is_about_a_peer": False}
    words = verdict([rank(0), late(1, handling=handling, place=place)])
    assert ("Start with the error" in words, "If it is expected" in words) == (is_blamed, not is_blamed)


def test_a_hang_after_the_ranks_have_finished():
    program = ProcessStatus(pid=7, quiet=99, has_ever_moved=True, place=AT_SAVE)
    words = verdict([*(late(number, has_ended=True, status=0) for number in range(2)), program])
    assert "process 7  is at a.py:9" in words and "rank" not in words


def loop(number, batches, has_run_out, previous=10):
    return [[77, number, batches, has_run_out, previous]]


@pytest.mark.parametrize(
    "own, theirs, cause",
    [
        (loop(2, 11, 0, 11), loop(2, 10, 1), "different numbers of batches"),
        (loop(2, 10, 0), loop(2, 10, 1), "skipped there alone"),
        (loop(3, 1, 0), loop(2, 10, 1), None),  # it is saving between two epochs
        (loop(2, 10, 1), loop(2, 10, 1), None),  # both loaders read ahead, and it is slow in the last step
    ],
)
def test_what_a_loader_that_ran_out_shows(own, theirs, cause):
    ranks = [rank(0, loops=own), late(1, loops=theirs)]
    assert ("ran out" in verdict(ranks)) == bool(cause) and (
        cause in Stall(ranks).cause() if cause else not Stall(ranks).cause()
    )


@pytest.mark.parametrize("place, cause", [(AT_BACKWARD, "Every rank has to give"), (IN_A_CALL, "different lines")])
def test_sizes_that_differ_may_be_of_different_calls(place, cause):
    assert cause in verdict([rank(0), rank(1, groups={"0": group(size=1, place=place)})])


@pytest.mark.parametrize("activity, is_a_stall", [("idle", True), ("busy", False)])
def test_a_program_that_computes_may_be_making_steps_that_are_not_counted(activity, is_a_stall):
    words = verdict([ProcessStatus(pid=7, quiet=99, has_ever_moved=True, place=AT_SAVE, activity=activity)])
    assert ("progress" in words) == is_a_stall


def test_the_stall_is_told_although_another_machine_was_terminated_first():
    gone = rank(0, quiet=4, is_remote=True, has_ended=True, status=-signal.SIGTERM, trouble_at=5)
    assert_says(verdict([gone, late(1, quiet=4)]), "rank 0 died of SIGTERM", "in all_reduce", "rank 1 never entered it")
