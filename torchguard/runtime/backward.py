"""The one wrapper on autograd's entry to its engine, for all who watch backward passes."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch

from . import internals
from .patching import Patches, SharedPatches


class BackwardPass(NamedTuple):
    roots: Any
    inputs: Any  # if any were named
    accumulates: bool  # into `.grad`, as `backward` does and `autograd.grad` does not


Watcher = Callable[[Callable[[], Any], BackwardPass], Any]  # it calls its first argument to run the pass


def watch(patches: Patches, watcher: Watcher, *, may_refuse: bool = False) -> None:
    """Until the patches are undone. One that may refuse a pass is called first, so that the others never see it."""
    user = may_refuse, watcher
    _shared.add_user(user)
    patches.on_undo(functools.partial(_shared.remove_user, user))


@internals.dynamo.never_compiled
def _run_watched(run_engine: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
    backward_pass = BackwardPass(*internals.autograd.arguments_of_backward(args, kwargs))
    run = functools.partial(run_engine, *args, **kwargs)
    for _, watcher in sorted(_shared.users, key=lambda user: user[0]):
        run = functools.partial(watcher, run, backward_pass)
    return run()


_shared = SharedPatches(lambda patches: patches.wrap(torch.autograd, internals.autograd.BACKWARD, _run_watched))
