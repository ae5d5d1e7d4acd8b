"""`load_state_dict(strict=False)` that has loaded nothing, though the weights are there."""

from __future__ import annotations

import ast
import collections
import re
from typing import Any, Collection

from torch.nn import Module

from ..introspect import source
from ..introspect.objects import items_of, literal
from ..introspect.source import Place
from ..messages.text import listing
from ..runtime import stack
from .looking import Look

_MOST_READINGS = 3


def check(look: Look, module: Module, checkpoint: Any, result: Any) -> None:
    items = {key: value for key, value in items_of(checkpoint) or () if type(key) is str}
    wanted = set(result.missing_keys)
    if not items or not set(result.unexpected_keys).issuperset(items):
        return
    if (cure := _cure_for_nesting(items, wanted) or _cure_for_a_prefix(set(items), wanted)) and not _tries_again():
        look.warn(
            f"load_state_dict(strict=False) has loaded nothing into {type(module).__name__}.",
            cure,
            facts=[("given", literal(next(iter(items)))), ("wanted", literal(result.missing_keys[0]))],
        )


def _cure_for_nesting(items: dict[str, Any], wanted: set[str]) -> str | None:
    inner = {
        f"checkpoint[{literal(key)}]": {name for name, _ in items_of(value) or () if type(name) is str}
        for key, value in items.items()
    }
    if holders := [holder for holder, names in inner.items() if 2 * len(wanted & names) > len(wanted)]:
        return f"The weights are one level down. Pass {listing(holders, 'or')}."
    cures = {holder: cure for holder, names in inner.items() if (cure := _cure_for_a_prefix(names, wanted))}
    if not cures:
        return None
    holders = list(cures)
    return f"The weights are one level down, so set checkpoint = {listing(holders, 'or')}. {cures[holders[0]]}"


def _cure_for_a_prefix(given: set[str], wanted: set[str]) -> str | None:
    extra, lacking = _prefixes(given, wanted), _prefixes(wanted, given)
    matches = extra or lacking
    if not matches:
        return None
    prefix = next(iter(matches)) if len(matches) == 1 else "the_prefix_that_you_mean"  # the student's, or the teacher's
    cure = (
        f"Take it off first: torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(checkpoint, {prefix})"
        if extra
        else f"Put it on first: checkpoint = {{{prefix} + key: value for key, value in checkpoint.items()}}"
    )
    most = max(matches.values())
    count = f"{'up to ' if len(matches) > 1 else ''}{most:,} of the model's {len(wanted):,} keys match"
    rest = " The others would still not load, so read the result's missing_keys." if most < len(wanted) else ""
    return f"{'Without' if extra else 'With'} the prefix {listing(list(matches), 'or')}, {count}.{rest} {cure}"


def _prefixes(long_keys: Collection[str], short_keys: set[str]) -> dict[str, int]:
    """As literals, those that account for most of the short keys, with their counts. Many such tell nothing."""
    splits = ((key[: dot.end()], key[dot.end() :]) for key in long_keys for dot in re.finditer(r"\.", key))
    matches = collections.Counter(prefix for prefix, rest in splits if rest in short_keys)
    good = {literal(prefix): count for prefix, count in sorted(matches.items()) if 2 * count > len(short_keys)}
    return good if len(good) <= _MOST_READINGS else {}


def _tries_again() -> bool:
    """Whether the caller tests the result, and loads in a loop or a second time."""
    frames = (frame for frame in stack.frames() if not stack.is_plumbing(frame.f_code.co_filename))
    caller = next(frames, None)
    statements = [] if caller is None else source.enclosing_statements(Place.of(caller))
    if caller is None or not statements:
        return False
    text, is_a_loop = source.of_the_loop_or_function(Place.of(caller))
    targets = (node for target in getattr(statements[-1], "targets", ()) for node in ast.walk(target))
    results = [node.id for node in targets if isinstance(node, ast.Name)]
    is_tested = any(re.search(rf"(?m)^\s*(if|elif|while)\b.*\b{name}\b", text) for name in results)
    return (is_tested or isinstance(statements[-1], ast.If)) and (is_a_loop or text.count("load_state_dict") > 1)
