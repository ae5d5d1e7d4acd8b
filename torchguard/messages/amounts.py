"""Sizes and times in words."""

from __future__ import annotations

MIB, GIB = 1 << 20, 1 << 30


def amount(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / MIB:.0f} MiB" if size >= 10 * MIB else f"{size / MIB:.1f} MiB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return counted(round(seconds), "second")
    return f"{int(seconds / 60)} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
