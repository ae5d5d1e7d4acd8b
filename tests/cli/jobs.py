"""Starting a job under `torchguard run`, and ending it once it is where the test wants it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from ..support import ROOT, script

RUN = [sys.executable, "-m", "torchguard", "run"]

DDP = """
import ctypes, datetime, os, signal, sys, time
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(os.environ.get("TIMEOUT", 300))))
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def step():
    optimizer.zero_grad()
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()

def arrive():
    open(f"arrived{rank}", "w").close()
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(ranks, *options, port=None):
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *options]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
    return result


def state_of(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "gone"


class Job(contextlib.AbstractContextManager):
    def __init__(self, folder, code, *words, start="", name="r", prefix=RUN, **variables):
        self.folder, self._name = folder, name
        self.temporary = Path(tempfile.mkdtemp())  # short enough for a socket's name
        if code is not None:
            script(folder, start + textwrap.dedent(code), "train.py")
        own = {"PYTHONPATH": str(ROOT), "TMPDIR": str(self.temporary), "GLOO_SOCKET_IFNAME": "lo"}
        flags = ["--report-file", f"{name}.json"] * (prefix is RUN)
        with open(folder / f"{name}.log", "w") as log:
            self.process = subprocess.Popen(
                [*prefix, *flags, *words, "train.py"],
                cwd=folder,
                env={**os.environ, **own, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            )

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self.temporary, ignore_errors=True)

    def processes(self):
        """All that it has started, by the variable that they inherit."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                found += [int(path.parent.name)] * (f"TMPDIR={self.temporary}\0".encode() in path.read_bytes())
        return found

    def own_files(self):
        return list(self.temporary.glob("torchguard-*/*"))

    @property
    def output(self):
        return (self.folder / f"{self._name}.log").read_text(errors="replace")

    def report(self, label=""):
        return json.loads((self.folder / f"{self._name}{label}.json").read_text())

    def has_arrived(self, count=1):
        assert self.process.poll() is None, self.output
        return len(list(self.folder.glob("arrived*"))) >= count

    def wait_until_stuck(self, count=1):
        until(lambda: self.has_arrived(count))
        time.sleep(5)

    def verdict(self, number=None):
        """It has to be the last thing that the job prints."""
        if number:
            self.process.send_signal(number)
        self.process.wait(120)
        words = self.report()["verdict"]
        assert words and self.output.endswith(words + "\n") and "Please report" not in self.output, self.output
        return words


def assert_says(text, *phrases):
    """Spaces and line breaks do not count."""
    plain = " ".join(text.split())
    assert not [phrase for phrase in phrases if phrase not in plain], text
