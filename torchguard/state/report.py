"""What the guard did, counted."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Iterable, Sequence

FORMAT_VERSION = 1


class Report:
    """Live counts for one `enable()` or `guard()`, including the blocks nested in it. Prints as a table."""

    def __init__(self) -> None:
        self._checks: dict[str, int] = defaultdict(int)
        self._errors: dict[str, int] = defaultdict(int)
        self._fallbacks: dict[tuple[str, str], int] = defaultdict(int)
        self._waits: dict[tuple[str, str], int] = defaultdict(int)
        self._unchecked: dict[str, int] = defaultdict(int)
        self._mistakes: dict[tuple[str, str], None] = {}  # by name and line, in the order in which they were found
        self._has_a_front = False

    @property
    def checks(self) -> dict[str, int]:
        """Calls examined, by rule."""
        return dict(self._checks)

    @property
    def errors(self) -> dict[str, int]:
        """Calls refused, by rule."""
        return dict(self._errors)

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

    @property
    def mistakes(self) -> dict[str, int]:
        """Lines at which a silent mistake was found, by its name."""
        return dict(Counter(name for name, _ in list(self._mistakes)))

    def as_dict(self) -> dict[str, Any]:
        """A snapshot that `json.dump` takes."""
        return {
            "version": FORMAT_VERSION,
            "checks": self.checks,
            "errors": self.errors,
            "fallbacks": self.fallbacks,
            "fallback_sites": _site_records(self.fallback_sites),
            "wait_sites": _site_records(self.wait_sites),
            "unchecked": self.unchecked,
            "mistakes": self.mistakes,
        }

    def __str__(self) -> str:
        columns = self.checks, self.errors, self.fallbacks, _by_rule(self.wait_sites)
        rules = sorted({rule for column in columns for rule in column})
        rows = [(rule, *(column.get(rule, 0) for column in columns)) for rule in rules]
        tables = [
            _table(("rule", "checks", "errors", "fallbacks", "waits"), rows),
            _table(("fallback at", "rule", "calls"), _site_rows(self.fallback_sites)),
            _table(("wait at", "rule", "waits"), _site_rows(self.wait_sites)),
            _table(("mistake", "at"), self._mistakes),
            _table(("not checked", "count"), self.unchecked.items()),
        ]
        text = "\n\n".join(filter(None, tables)) or "torchguard saw no guarded call."
        return f"{text}\n\nThe compiled front is loaded." if self._has_a_front else text

    __repr__ = __str__


def _by_rule(by_site: dict[tuple[str, str], int]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for (rule, _), count in by_site.items():
        totals[rule] += count
    return dict(totals)


def _site_records(by_site: dict[tuple[str, str], int]) -> list[dict[str, Any]]:
    return [{"rule": rule, "site": site, "count": count} for site, rule, count in _site_rows(by_site)]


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
