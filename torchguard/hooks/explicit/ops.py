"""The ops that stand for explicit rules in Dynamo's graph. Each turns into its check when that graph is traced on."""

from __future__ import annotations

import functools

import torch
import torch.fx

from ... import rules
from ...checks.rule import ExplicitRule
from .serving import serve

# Never removed: graphs that were compiled while the guard was installed go on calling them.
_library = torch.library.Library("torchguard", "FRAGMENT")

for _rule in rules.RULES:
    if isinstance(_rule, ExplicitRule):
        _library.define(f"{_rule.op_name}({_rule.schema}) -> ()")
        for _key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
            _library.impl(_rule.op_name, functools.partial(serve, _rule), _key)
        torch.fx.node.has_side_effect(getattr(torch.ops.torchguard, _rule.op_name).default)
