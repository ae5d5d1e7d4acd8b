"""The shape that all messages share: a headline, labelled facts, and the way out."""

from __future__ import annotations

import sys
from typing import Callable, Iterable, Sequence, Tuple, TypeVar

import torch

from .. import callers

T = TypeVar("T")
Fact = Tuple[str, str]


def attempt(step: Callable[[], T]) -> T | None:
    """A failure while explaining must not hide the error that is being explained."""
    try:
        return step()
    except Exception:
        return None


def compose(headline: str, *parts: str | Iterable[Fact] | None) -> str:
    lines = [headline]
    for part in parts:
        if isinstance(part, str):
            lines.append(f"  {part}")
        elif part is not None:
            lines += [f"  {label:<7} {text}" for label, text in part]
    return "\n".join(lines)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def summary(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor)}{list(tensor.shape)} on {tensor.device}"


def number(value: float) -> str:
    if isinstance(value, float):
        short = f"{value:.6g}"
        return repr(value) if value != 1 and short == "1" else short  # 1.0000001 must not read as 1
    return str(value)


def listing(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def whereabouts(sites: Iterable[callers.Site] | None = None) -> list[Fact]:
    """The user's line, the library's line if the call came through one, and the rank."""
    stack = list(callers.sites() if sites is None else sites)
    users = next((site for site in stack if not callers.is_installed(site.file)), None)
    facts = [("called", site.with_source()) for site in ([users] if users else stack[:1])]
    if users and users != stack[0]:
        facts.append(("inside", stack[0].with_source()))
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        facts.append(("rank", f"{distributed.get_rank()} of {distributed.get_world_size()}"))
    return facts
