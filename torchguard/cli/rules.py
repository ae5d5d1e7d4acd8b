"""`torchguard rules`."""

from __future__ import annotations

import torch

from .. import hooks, rules
from ..reroute.table import KNOWN_BUGS
from ..rules.mistakes import MISTAKES
from ..runtime.installed import BUILD, HAS_DISPATCHER_HOOKS
from ..runtime.releases import Backend


def _state(name: str, active: set[str]) -> str:
    if name in active:
        return "active"
    if name in MISTAKES or any(rule.is_needed() for rule in rules.RULES if rule.name == name):
        return "inactive: needs torch 2.4 or later"
    is_for_a_gpu = not any(bug.on_cpu for bug in KNOWN_BUGS if bug.rule == name)
    return (
        "inactive: a CPU-only build"
        if is_for_a_gpu and BUILD.backend is Backend.CPU
        else "inactive: this torch does not need it"
    )


def rule_list() -> str:
    active = {rule.name for rule in hooks.active_rules()} | set(MISTAKES if HAS_DISPATCHER_HOOKS else ())
    lines = [f"{'family':<12}{'rule':<24}on torch {torch.__version__}"]
    for family, names in rules.NAMES_BY_FAMILY.items():
        lines += [f"{family:<12}{name:<24}{_state(name, active)}" for name in names]
    return "\n".join(lines)
