"""Process groups."""

from __future__ import annotations

from .names import private

default_store = private("torch.distributed.distributed_c10d._get_default_store", (1, 5))
