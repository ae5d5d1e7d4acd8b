"""All that is switched on when a block opens or `enable()` is called, and off again afterwards."""

from __future__ import annotations

from . import aftermath, debug, hooks
from .checks.postmortem import postmortem
from .checks.recorder import recorder
from .hooks.front import front
from .runtime.captures import captures
from .state.policy import Policy

check_indices = hooks.explicit.check_indices


def start(settings: Policy) -> None:
    hooks.install(settings)
    if front.is_in_use:
        settings.note_the_front()
    captures.watch(before_capture=recorder.prepare_for_capture)
    aftermath.listen()
    debug.start(settings)


def watch_loaders() -> None:
    debug.SAMPLES.start(Policy())


def stop(settings: Policy, error: BaseException | None = None) -> None:
    """`error` is on its way out of the block. One that does not wait, or that locates, raises KernelError for it."""
    debug.stop(settings, error)
    if error is None:
        return
    if not settings.wait and (explained := postmortem.kernel_error(error)):
        raise explained from error
    aftermath.explain(error)


def release() -> None:
    """With the guard off: let go of what is kept between blocks."""
    captures.unwatch()
    debug.release()


def remove() -> None:
    aftermath.stop_listening()
    hooks.remove()
