"""`torchguard rules`."""

from __future__ import annotations

import torch

from .. import hooks, rules
from ..reroute.table import KNOWN_BUGS
from ..runtime.installed import BUILD
from ..runtime.releases import Backend


def _state(name: str, active: set[str]) -> str:
    if name in active:
        return "active"
    if any(rule.is_needed() for rule in rules.RULES if rule.name == name):
        return "inactive: needs torch 2.4 or later"
    is_for_a_gpu = not any(bug.on_cpu for bug in KNOWN_BUGS if bug.rule == name)
    return (
        "inactive: a CPU-only build"
        if is_for_a_gpu and BUILD.backend is Backend.CPU
        else "inactive: this torch does not need it"
    )


def rule_list() -> str:
    active = {rule.name for rule in hooks.active_rules()}
    lines = [f"{'family':<10}{'rule':<24}on torch {torch.__version__}"]
    for family, members in rules.FAMILIES.items():
        names = dict.fromkeys(rule.name for rule in members)
        lines += [f"{family:<10}{name:<24}{_state(name, active)}" for name in names]
    return "\n".join(lines)
