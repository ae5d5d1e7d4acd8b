"""Which task of a job this is, where SLURM, MPI or the user has started the same command several times."""

from __future__ import annotations

import itertools
import os
import re
import socket
from typing import Sequence

_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate")
# A task's number, the count of tasks, and what tells one job from the next. MPI's tasks inherit SLURM's variables.
_SCHEDULERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE OMPI_MCA_ess_base_jobid SLURM_JOB_ID"),
    ("PMI_RANK", "PMI_SIZE", "PMI_JOBID SLURM_JOB_ID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS SLURM_NTASKS", "SLURM_JOB_ID SLURM_STEP_ID SLURM_RESTART_COUNT"),
)


def find(command: Sequence[str]) -> dict[str, str] | None:
    """Its name, and a text that is the same for all the tasks of its job. None if it is alone."""
    if os.environ.get("RANK", "").isdigit() and not starts_ranks(command):
        return {"name": f"rank{int(os.environ['RANK'])}", "job": " ".join(_values("WORLD_SIZE TORCHELASTIC_RUN_ID"))}
    return find_unranked(command)


def find_unranked(command: Sequence[str]) -> dict[str, str] | None:
    for number, counts, job in _SCHEDULERS:
        if (index := os.environ.get(number, "")).isdigit():
            count = next(iter(_values(counts)), "")
            is_batch_script = number == "SLURM_PROCID" and _values("SLURM_JOB_ID") and not _values("SLURM_STEP_ID")
            if index == "0" and (count in ("", "1") or is_batch_script):
                continue
            return {"name": f"task{int(index)}", "job": " ".join([count, *_values(job)])}
    return _agent(command)


def _values(names: str) -> list[str]:
    return [os.environ[name] for name in names.split() if name in os.environ]


def starts_ranks(command: Sequence[str]) -> bool:
    return any(os.path.basename(word) in _LAUNCHERS for word in _before_the_script(command))


def _before_the_script(command: Sequence[str]) -> list[str]:
    return list(itertools.takewhile(lambda word: not word.endswith(".py"), command))


def _agent(command: Sequence[str]) -> dict[str, str] | None:
    """No variable marks torchrun's agent, so its arguments have to."""

    def option(*names: str) -> str:
        given = re.search(rf" --(?:{'|'.join(names).replace('_', '[-_]')})[= ](\S+)", words)
        return given[1] if given else os.environ.get(f"PET_{names[0].upper()}", "")

    words = " ".join(_before_the_script(command))
    nodes, node = option("nnodes", "num_machines"), option("node_rank", "machine_rank")
    if not starts_ranks(command) or nodes in ("", "1", "1:1"):
        return None
    if node.isdigit() and option("rdzv_backend") in ("", "static"):  # other backends number the nodes later
        return {"name": f"node{int(node)}", "job": nodes}
    return {"name": f"{_on_this_host()}{os.getpid()}", "job": f"{nodes} {option('rdzv_id')}".strip()}


def _on_this_host() -> str:
    return f"node-{re.sub(r'[^A-Za-z0-9]', '-', socket.gethostname())}-"


def are_siblings(task: dict[str, str] | None, other: object) -> bool:
    """Whether `other` may be another task of the same job. If it is of an earlier one, its successor clears up."""
    if task is None or not isinstance(other, dict) or other.get("job") != task["job"] or other == task:
        return False
    agent = re.fullmatch(rf"{_on_this_host()}(\d+)", str(other.get("name")))
    return agent is None or may_be_running(int(agent[1]))


def may_be_running(process: int) -> bool:
    try:
        if os.name != "nt":  # there, this would end it
            os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
