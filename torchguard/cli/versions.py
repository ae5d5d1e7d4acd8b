"""What the process runs on, for the report file."""

from __future__ import annotations

from typing import Callable

import torch

from ..runtime import internals
from ..state.faults import attempt
from ..version import __version__


class Versions:
    def __init__(self) -> None:
        self._card: str | None = None

    def watch_for_the_card(self, then: Callable[[], None]) -> None:
        """It is asked when the program starts CUDA. We must not start it, and by the end it may be lost."""

        def note() -> None:
            names = (torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count()))
            self._card = ", ".join(dict.fromkeys(names))
            then()

        internals.cuda.when_started(lambda: attempt(note, "naming the card"))

    def as_dict(self) -> dict[str, str | None]:
        toolkit = torch.version.cuda or getattr(torch.version, "hip", None)
        return {"torchguard": __version__, "torch": str(torch.__version__), "cuda": toolkit, "card": self._card}
