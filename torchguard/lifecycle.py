"""Wires the features to the guard, and switches both on when a block opens or `enable()` is called."""

from __future__ import annotations

import importlib

from . import failures, features, hooks
from .checks.postmortem import postmortem
from .checks.recorder import recorder
from .front import front
from .runtime.device import captures
from .state import internal_errors, log
from .state.flags import flags
from .state.policy import Policy

# Folders, each with a `feature`. They start, and explain an error, in this order.
FEATURES = ["memory", "mismatch", "autograd", "finite", "samples", "skips", "mistakes", "locate"]
features.loaded[:] = [importlib.import_module(f".{name}", __package__).feature for name in FEATURES]

check_indices = hooks.explicit.check_indices


def start(settings: Policy) -> None:
    hooks.install(settings)
    if front.is_in_use:
        settings.note_the_front()
    captures.watch(before_capture=recorder.prepare_for_capture)
    failures.listen()
    features.start(settings)


def stop(settings: Policy, error: BaseException | None = None) -> None:
    """`error` is on its way out of the block. One that does not wait, or that locates, raises KernelError for it."""
    features.stop(settings, error)
    if error is None:
        return
    if not settings.wait and (explained := postmortem.kernel_error(error)):
        raise explained from error
    failures.explain_at_a_block(error)


def release() -> None:
    """With the guard off: let go of what is kept between blocks."""
    captures.unwatch()
    for feature in features.loaded:
        feature.release()


def remove() -> None:
    failures.stop_listening()
    for feature in features.loaded:
        feature.remove()
    hooks.remove()


def reset() -> None:
    """After `remove`: forget all that the process has said, failed at and recorded, as a test must."""
    from .reroute import messages, recovery

    messages.forget_warnings()
    recovery.forget_failures()
    log.forget_what_was_told()
    internal_errors.seen.clear()
    recorder.forget_records()
    postmortem.forget()
    failures.forget()
    flags.forget()
