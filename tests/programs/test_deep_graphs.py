"""Long autograd graphs. torch frees them in a loop, but recursively once their nodes have Python objects."""

import contextlib
import resource

import torch
from torch.nn import functional

from .rows import CPU, CUDA, correct_program


def chain(run, step, length):
    start, ids = run.place(torch.ones(2, 2)).requires_grad_(), run.place(torch.tensor([1, 0]))
    end = start
    for _ in range(length):
        end = step(end, ids)
    end.sum().backward()
    return start


@correct_program(devices=CPU, may_crash=True)
def test_sixty_thousand_gathers(run):
    order = torch.tensor([[1, 0], [0, 1]])
    return chain(run, lambda x, _: x.gather(0, order), 60_000)


@contextlib.contextmanager
def small_stack():
    """A thirty-second of the usual 8 MiB, so that 2,500 steps are as deep as 80,000."""
    limits = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (256 << 10, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, limits)


STEPS = [
    lambda x, ids: x[ids],
    lambda x, ids: x.index_select(0, ids),
    lambda x, ids: x.index_add(0, ids, x.detach(), alpha=0),
    lambda x, ids: functional.embedding(ids, x),
    lambda x, ids: x.softmax(1),
    lambda x, ids: x.tanh(),  # it has no rule, but `finite="op"` sees it
]


@correct_program(since=(2, 4), devices=CPU + CUDA, may_crash=True, with_values=False)
def test_chains_of_other_ops(run):
    with small_stack():
        return [chain(run, step, 2_500) for step in STEPS]
