"""What Linux tells of a process and of the machine. Elsewhere, nearly every answer is None."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import struct
import sys
from typing import NamedTuple

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # from Linux 6.15


def read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


class Stat(NamedTuple):
    state: str
    cpu_seconds: float
    start: int
    status: int | None  # of a zombie


def stat_of(process: int, thread: int | None = None) -> Stat | None:
    fields = (
        read(f"/proc/{process}/task/{thread}/stat" if thread else f"/proc/{process}/stat").rpartition(") ")[2].split()
    )
    if not fields:
        return None
    cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    status = _decoded(int(fields[49])) if fields[0] == "Z" and fields[49:] else None
    return Stat(fields[0], cpu_seconds, int(fields[19]), status)


def _decoded(status: int) -> int:
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def handle_for(process: int) -> int | None:
    """It becomes readable when the process ends."""
    with contextlib.suppress(OSError, AttributeError):
        return os.pidfd_open(process)
    return None


def status_after_reaping(handle: int) -> int | None:
    import fcntl

    with contextlib.suppress(OSError):
        info = fcntl.ioctl(handle, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
        if struct.unpack_from("Q", info)[0] & _PIDFD_INFO_EXIT:
            return _decoded(struct.unpack_from("i", info, 60)[0])
    return None


def ignores(process: int, number: int) -> bool:
    mask = re.search(r"^SigIgn:\s+(\w+)", read(f"/proc/{process}/status"), re.M)
    return mask is not None and bool(int(mask[1], 16) >> (number - 1) & 1)


def has_open(process: int, descriptor: int | None, path: str) -> bool:
    try:
        return os.path.samefile(f"/proc/{process}/fd/{descriptor}", path)
    except OSError:
        return False


def signal_a_thread(process: int, thread: int, number: int) -> None:
    """A signal for the process would cut short whichever call another of its threads is in."""
    import ctypes

    with contextlib.suppress(AttributeError):  # before glibc 2.30
        ctypes.CDLL(None).tgkill(process, thread, number)


def own_memory(process: int) -> int | None:
    """Resident, and neither a file's nor shared."""
    pages = read(f"/proc/{process}/statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") or None if pages else None


def private_memory(process: int) -> int | None:
    """Slower, but it shows the pages that a forked worker has come to copy from its parent."""
    found = re.search(r"^Private_Dirty:\s+(\d+)", read(f"/proc/{process}/smaps_rollup"), re.M)
    return int(found[1]) << 10 if found else None


def shared_memory() -> tuple[int, int] | None:
    """The bytes of /dev/shm that are used, and its size."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            disk = os.statvfs("/dev/shm")
            return (disk.f_blocks - disk.f_bavail) * disk.f_frsize, disk.f_blocks * disk.f_frsize
    return None


def oom_counter(root: str = "/") -> str | None:
    """The file in which the kernel counts kills for lack of memory: the job's cgroup's, or else the machine's."""
    groups = dict(line.split(":", 2)[1:] for line in read(f"{root}proc/self/cgroup").splitlines())
    folder, name = ("/memory", "memory.oom_control") if "memory" in groups else ("", "memory.events")
    own = groups.get("memory", groups.get("", ""))
    parents = [own.rsplit("/", up)[0] for up in range(own.count("/") + 1)]  # a container sees its own as the top
    paths = [*(f"{root}sys/fs/cgroup{folder}{parent}/{name}" for parent in parents), f"{root}proc/vmstat"]
    return next((path for path in paths if oom_kills(path) is not None), None)


def oom_kills(counter: str | None) -> int | None:
    found = re.search(r"^oom_kill (\d+)", read(counter), re.M) if counter else None
    return int(found[1]) if found else None


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def numbers_of(names: str) -> set[int]:
    """Those of the signals that this system has."""
    return {getattr(signal, name) for name in names.split() if hasattr(signal, name)}
