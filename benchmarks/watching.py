"""What `torchguard run` adds to a DDP job of two ranks: `python -m benchmarks.watching`.

One job switches its counters, its threads and its watcher on and off, since two jobs differ by more than these cost.
"""

import contextlib
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS, STEPS_IN_A_ROUND = 100, 400


def helpers():
    """`run`, its watcher and its witness."""
    launcher = os.getppid()
    run = int(Path(f"/proc/{launcher}/stat").read_text().rpartition(") ")[2].split()[1])
    return [run, *sorted(set(map(int, Path(f"/proc/{run}/task/{run}/children").read_text().split())) - {launcher})]


def megabytes(kind, processes):
    texts = (Path(f"/proc/{each}/smaps_rollup").read_text() for each in processes)
    return sum(int(re.search(rf"^{kind}:\s+(\d+)", text, re.M)[1]) for text in texts) / 1000


@contextlib.contextmanager
def unwatched(rank):
    from torchguard import failures

    monitor, others = failures.observers[0], helpers()[1:] * (rank == 0)
    monitor._patches.undo()
    monitor._heartbeat.stop()
    for each in others:
        os.kill(each, signal.SIGSTOP)
    yield
    for each in others:
        os.kill(each, signal.SIGCONT)
    monitor._progress.install(monitor._patches)
    monitor._heartbeat.start()


def one_rank():
    import torch
    import torch.distributed as dist

    import torchguard

    torchguard.disable()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    loader = torch.utils.data.DataLoader(list(torch.randn(16 * STEPS_IN_A_ROUND, 64)), 16)

    def seconds_for_a_step(mode):
        with mode:
            dist.barrier()
            start = time.perf_counter()
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            return (time.perf_counter() - start) / STEPS_IN_A_ROUND

    def say_the_memory(steps):
        shared, own = megabytes("Pss", helpers()), megabytes("Pss", [os.getpid()])
        rss = megabytes("Rss", helpers())
        print(f"{steps:>9,} steps: run and its helpers {shared:.1f} MB (PSS; RSS {rss:.1f}), rank 0 {own:.1f} MB")

    rounds, order = [], random.Random(0)
    for done in range(1, ROUNDS + 1):
        modes = [("on", contextlib.nullcontext()), ("off", unwatched(rank))]
        rounds.append({name: seconds_for_a_step(mode) for name, mode in order.sample(modes, 2)})
        if rank == 0 and done % (ROUNDS // 5) == 0:
            say_the_memory(2 * done * STEPS_IN_A_ROUND)
    if rank == 0:
        ratios = [each["on"] / each["off"] for each in rounds]
        step, error = statistics.median(each["off"] for each in rounds), statistics.stdev(ratios) / ROUNDS**0.5
        print(f"a step of {step * 1e3:.2f} ms takes {statistics.median(ratios):.4f}x as long (± {error:.4f})")
    dist.destroy_process_group()
    time.sleep(0.5)  # gloo's threads abort the process if they still hold a tensor when Python exits


if __name__ == "__main__" and "RANK" in os.environ:
    one_rank()
elif __name__ == "__main__":
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", __spec__.name]
    sys.exit(subprocess.call([sys.executable, "-m", "torchguard", "run", *torchrun]))
