"""The shape that all messages share: a headline, labelled facts, and the way out."""

from __future__ import annotations

import re
from typing import Any, Iterable, Sequence, Tuple

import torch

from ..runtime import job, stack
from ..runtime.tensors import TensorMeta

Fact = Tuple[str, str]

_START = re.compile(r"\w\w:/+|^//")  # pathlib leaves one slash after the scheme
# A password may hold a slash, but what follows a port is a path.
_USER = re.compile(r"[^/?:]*:(?!\d+[/?])[^?]*@|[^/?:]*:(?!\d+[/?])[^@]*@|[^/?]*@")
_QUERY = re.compile(r"(?s)[?#][^=/]*=.*")  # with no scheme, only its form tells it from a part of a file's name


def compose(headline: str, *parts: str | Iterable[Fact] | None) -> str:
    lines = [headline]
    for part in parts:
        if isinstance(part, str):
            lines.append(f"  {part}")
        elif part is not None:
            lines += [f"  {label:<7} {text}" for label, text in part]
    return "\n".join(lines)


def dtype_name(tensor: torch.Tensor | TensorMeta) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def dtype_and_shape(tensor: torch.Tensor | TensorMeta) -> str:
    is_ragged = getattr(tensor, "is_nested", False)  # it may have no shape
    return f"nested {dtype_name(tensor)}" if is_ragged else f"{dtype_name(tensor)}{list(tensor.shape)}"


def summary(tensor: torch.Tensor | TensorMeta) -> str:
    return f"{dtype_and_shape(tensor)} on {tensor.device}"


def number(value: float) -> str:
    if isinstance(value, float):
        short = f"{value:.6g}"
        return repr(value) if value != 1 and short == "1" else short  # 1.0000001 must not read as 1
    return str(value)


def without_secrets(name: Any) -> Any:
    """A sample's name or key. A URL in it loses its user, its password and its query."""
    if type(name) is tuple:
        return tuple(map(without_secrets, name))
    if not isinstance(name, str):
        return name
    parts = []
    for part in name.split("::"):  # as fsspec chains them
        if start := _START.search(part):
            user = _USER.match(part, start.end())
            part = part[: start.end()] + part[(user or start).end() :].partition("?")[0]
        parts.append(_QUERY.sub("", part))
    return "::".join(parts)


def text_without_secrets(text: str) -> str:
    return re.sub(r"""(?<=')[^']+(?=')|[^\s'"]+""", lambda word: without_secrets(word[0]), text)


def shown(key: object) -> str:
    """A dataset's, which may be a URL."""
    return text_without_secrets(repr(without_secrets(key)))


def listing(items: Sequence[str], conjunction: str = "and", *, total: int = 0) -> str:
    """`total` is how many there are, where `items` may be only the first few."""
    if total > len(items):
        return f"{', '.join(items)} {and_more(total - len(items))}"
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} {conjunction} {items[-1]}"


def and_more(count: int) -> str:
    return f"and {count:,} more"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def whereabouts(sites: Iterable[stack.Site] | None = None) -> list[Fact]:
    """The user's line, the library's line if the call came through one, and the rank."""
    lines = list(stack.sites() if sites is None else sites)
    users = next((site for site in lines if not stack.is_installed(site.file)), None)
    facts = [("called", site.with_source()) for site in ([users] if users else lines[:1])]
    if users and users != lines[0]:
        facts.append(("inside", lines[0].with_source()))
    if ranks := job.rank_and_size():
        facts.append(("rank", "{} of {}".format(*ranks)))
    return facts
