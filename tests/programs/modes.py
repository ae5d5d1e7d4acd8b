"""The table of modes. Each is a context manager that yields the guard's report."""

import contextlib

import torchguard

from ..support import RELEASE

MODES = {}


def mode(since=(1, 5)):
    def add(function):
        if since <= RELEASE:
            MODES[function.__name__] = contextlib.contextmanager(function)
        return function

    return add


def _enabled(**settings):
    try:
        yield torchguard.enable(**settings)
    finally:
        torchguard.disable()


@mode()
def default():
    yield from _enabled()


@mode()
def strict():
    yield from _enabled(strict=True)


@mode(since=(2, 4))
def not_waiting():
    yield from _enabled(wait=False)


@mode(since=(2, 4))
def finite_step():
    yield from _enabled(finite="step")


@mode(since=(2, 4))
def finite_op():
    yield from _enabled(finite="op")


@mode()
def skipping():
    try:
        with torchguard.guard() as report, torchguard.skipping():
            yield report
    finally:
        torchguard.disable()  # or DataLoaders would stay watched
