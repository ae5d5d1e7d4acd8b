import dataclasses

import pytest

from torchguard.reroute import known_bugs, rule, table


@pytest.fixture
def shrink(monkeypatch):
    """Replace the table by one of its own rows, with a lower limit."""

    def impose(name, words, at, **fields):
        row = next(row for row in table.KNOWN_BUGS if row.rule == name and words in f"{row.call}: {row.condition}")
        fields = {"when": None, **fields} if name in ("attention", "grid_sample") else fields
        shrunk = dataclasses.replace(row, at=at, established=known_bugs.ALWAYS, **fields)
        monkeypatch.setattr(rule, "rows_for_this_torch", lambda: [shrunk])

    return impose
