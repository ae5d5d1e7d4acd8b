"""What the guard did, counted."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable, Sequence


class Report:
    """Live counts for one `enable()` or `guard()`, including the blocks nested in it. Prints as a table."""

    def __init__(self) -> None:
        self._checks: dict[str, int] = defaultdict(int)
        self._fallbacks: dict[tuple[str, str], int] = defaultdict(int)
        self._waits: dict[tuple[str, str], int] = defaultdict(int)
        self._unchecked: dict[str, int] = defaultdict(int)

    @property
    def checks(self) -> dict[str, int]:
        """Calls examined, by rule."""
        return dict(self._checks)

    @property
    def fallbacks(self) -> dict[str, int]:
        """Calls that ran in tiles or on the CPU, by rule."""
        return _by_rule(self.fallback_sites)

    @property
    def fallback_sites(self) -> dict[tuple[str, str], int]:
        """The fallbacks, by (rule, "file:line")."""
        return dict(self._fallbacks)

    @property
    def wait_sites(self) -> dict[tuple[str, str], int]:
        """Times that a check waited for the device, by (rule, "file:line")."""
        return dict(self._waits)

    @property
    def unchecked(self) -> dict[str, int]:
        """What the guard could not check, by reason."""
        return dict(self._unchecked)

    def __str__(self) -> str:
        checks, fallbacks, waits = self.checks, self.fallbacks, _by_rule(self.wait_sites)
        rows = [(rule, checks[rule], fallbacks.get(rule, 0), waits.get(rule, 0)) for rule in sorted(checks)]
        tables = [
            _table(("rule", "checks", "fallbacks", "waits"), rows),
            _table(("fallback at", "rule", "calls"), _site_rows(self.fallback_sites)),
            _table(("wait at", "rule", "waits"), _site_rows(self.wait_sites)),
            _table(("not checked", "count"), self.unchecked.items()),
        ]
        return "\n\n".join(filter(None, tables)) or "torchguard saw no guarded call."

    __repr__ = __str__


def _by_rule(by_site: dict[tuple[str, str], int]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for (rule, _), count in by_site.items():
        totals[rule] = totals.get(rule, 0) + count
    return totals


def _site_rows(by_site: dict[tuple[str, str], int]) -> list[tuple[str, str, int]]:
    return sorted(((site, rule, count) for (rule, site), count in by_site.items()), key=lambda row: -row[2])


def _table(header: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    rows = list(body)
    if not rows:
        return ""
    widths = [max(len(str(cell)) for cell in column) for column in zip(header, *rows)]
    aligns = [">" if isinstance(cell, int) else "<" for cell in rows[0]]
    return "\n".join(
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths))
        for row in (header, *rows)
    )
