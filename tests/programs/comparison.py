"""Running a program plain and in each mode, and putting the differences into words."""

import contextlib
import textwrap
import traceback

import torch

import torchguard

from .running import outcome_of
from .snapshots import TensorSnapshot, bits

MOST_SHOWN = 4


def differences_by_mode(
    program, device, modes, may_say=None, tolerance=0, with_values=True, plain_mode=contextlib.nullcontext
):
    """The modes that change the program, each with a list of what it changes."""
    torchguard.uninstall()
    plain = outcome_of(program, device, plain_mode, with_values)

    def compare(name, is_patient=False):
        try:
            guarded = outcome_of(program, device, modes[name], with_values, is_patient)
        except Exception:
            return [f"raised: {traceback.format_exc(limit=-8)}"], []
        excuses = (may_say or {}).get(name, ())
        return list(_changes(plain, guarded, excuses, tolerance)), list(_longer_lives(plain, guarded))

    found = {}
    for name in modes:
        print(f"mode {name}", flush=True)  # all that is left to read after a crash
        changes, longer_lives = compare(name)
        if longer_lives and not changes:
            changes, longer_lives = compare(name, is_patient=True)
        if changes or longer_lives:
            found[name] = changes + longer_lives
    return found


def in_words(differences):
    """Modes that change the same things are named together."""
    modes_by_text = {}
    for name, found in differences.items():
        rest = [f"and {len(found) - MOST_SHOWN} more"] if len(found) > MOST_SHOWN else []
        modes_by_text.setdefault("\n".join(found[:MOST_SHOWN] + rest), []).append(name)
    return "\n".join(f"{', '.join(names)}:\n{textwrap.indent(text, '  ')}" for text, names in modes_by_text.items())


def _changes(plain, guarded, excuses, tolerance):
    yield from (line for line in guarded.said if not any(excuse in line for excuse in excuses))
    yield from (f"warned: {warning}" for warning in sorted(guarded.warnings - plain.warnings))
    for generator, state in plain.random_state.items():
        if guarded.random_state[generator] != state:
            yield f"the random state of {generator} differs"
    yield from changed_values(plain.recorded, guarded.recorded, tolerance)


def changed_values(plain, guarded, tolerance=0):
    for path in sorted(plain.keys() ^ guarded.keys()):
        yield f"{path} is {'missing' if path in plain else 'new'}"
    for path in filter(guarded.__contains__, plain):
        expected, actual = plain[path], guarded[path]
        if isinstance(expected, TensorSnapshot) and isinstance(actual, TensorSnapshot):
            yield from (f"{path} {change}" for change in _changes_of_tensor(expected, actual, tolerance))
        elif actual != expected:
            yield f"{path} is {actual!r:.200}, not {expected!r:.200}"


def _changes_of_tensor(expected, actual, tolerance):
    if actual.weak_references > expected.weak_references:
        yield "gained a weak reference"
    for attribute in sorted(actual.attributes - expected.attributes):
        yield f"gained the attribute {attribute}"
    for name, value in expected.metadata.items():
        if actual.metadata[name] != value:
            yield f"has {name} {actual.metadata[name]}, not {value}"
    are_alike = all(actual.metadata[name] == expected.metadata[name] for name in ("shape", "dtype"))
    if are_alike and not all(_are_equal(*pair, tolerance) for pair in zip(expected.values, actual.values)):
        yield "has other values"


def _are_equal(expected, actual, tolerance):
    if tolerance:
        return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance)
    return bits(actual) == bits(expected)


def _longer_lives(plain, guarded):
    for moment, alive in guarded.alive.items():
        kept = sorted(alive - plain.alive.get(moment, alive))
        if kept:
            yield f"still alive {moment}: {', '.join(kept[:MOST_SHOWN])}"
