"""The registry: every rule, by family."""

from __future__ import annotations

import difflib
from types import ModuleType
from typing import Iterable

from ..checks.handlers import handler_for as value_handler_for
from ..checks.rule import ValueRule
from ..reroute.handlers import FallbackHandler
from ..reroute.rule import FallbackRule
from ..runtime.calls import Call, Handler, Rule
from . import (
    assertions,
    attention,
    convolution,
    distance,
    embeddings,
    fused_losses,
    grouped,
    indexing,
    linalg,
    losses,
    optimizers,
    pooling,
    resampling,
    rows,
    sampling,
    segments,
    sparse,
)
from .mistakes import MISTAKES


def _declared_in(*modules: ModuleType) -> tuple[Rule, ...]:
    return tuple(value for module in modules for value in vars(module).values() if isinstance(value, Rule))


def by_op(rules: Iterable[Rule]) -> dict[str, Rule]:
    table: dict[str, Rule] = {}
    for rule in rules:
        for op in rule.ops:
            if table.setdefault(op, rule) is not rule:
                raise ValueError(f"{op} has two rules: {table[op].name} and {rule.name}")
    return table


FAMILIES = {
    "losses": _declared_in(losses, fused_losses),
    "indexing": _declared_in(embeddings, indexing, segments, grouped, sparse, assertions),
    "sampling": _declared_in(sampling),
    "distance": _declared_in(distance),
    "linalg": _declared_in(linalg),
    "layers": _declared_in(attention, convolution, pooling, resampling, rows),
    "optimizers": _declared_in(optimizers),
}
RULES = tuple(rule for family in FAMILIES.values() for rule in family)
NAMES_BY_FAMILY = {
    **{family: tuple(dict.fromkeys(rule.name for rule in members)) for family, members in FAMILIES.items()},
    "mistakes": MISTAKES,
}
NAMES = tuple(name for names in NAMES_BY_FAMILY.values() for name in names)


def expand_names(skip: str | Iterable[str]) -> frozenset[str]:
    """The rule names that a `skip` argument stands for."""
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip takes rule or family names, not {skip!r}. {_valid_names()}")
    names: set[str] = set()
    for name in [skip] if isinstance(skip, str) else skip:
        if name in NAMES:
            names.add(name)
        elif isinstance(name, str) and name in NAMES_BY_FAMILY:
            names.update(NAMES_BY_FAMILY[name])
        else:
            close = difflib.get_close_matches(str(name), [*NAMES_BY_FAMILY, *NAMES], n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"skip: there is no rule or family called {name!r}.{guess} {_valid_names()}")
    return frozenset(names)


def _valid_names() -> str:
    return f"Families: {', '.join(NAMES_BY_FAMILY)}. Rules: {', '.join(sorted(NAMES))}."


def handler_for(rule: Rule, call: Call) -> Handler:
    """The function that serves the calls of one of the rule's ops."""
    if isinstance(rule, ValueRule):
        return value_handler_for(rule, call)
    assert isinstance(rule, FallbackRule)
    return FallbackHandler(rule, call).handle
