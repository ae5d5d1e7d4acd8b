"""Runs at the start of every Python process under `torchguard run`, and guards it once it imports torch."""

import importlib
import os
import sys


def _say_unguarded(reason: object) -> None:
    print(f"torchguard: {sys.executable} runs unguarded: {reason}", file=sys.stderr)


class _SaysUnguarded:
    """Finds no module. It speaks when torch is imported, since a Python that never does that needs no guard."""

    def __init__(self, reason: str) -> None:
        self._reason, self._has_spoken = reason, False

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("torch.") and not self._has_spoken:  # a mere search for torch loads no part of it
            self._has_spoken = True
            _say_unguarded(self._reason)


def _guard(torch: object) -> None:
    try:
        from torchguard.cli.run import inside
    except ImportError as error:
        _say_unguarded(error)
    else:
        inside.guard_this_process()


def _wait_for_torch() -> None:
    try:
        import wrapt
    except ImportError as error:  # some other Python that the script has started
        sys.meta_path.insert(0, _SaysUnguarded(str(error)))
    else:
        wrapt.register_post_import_hook(_guard, "torch")


def _run_the_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this_module = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)  # the import that is running this file expects an entry


if __name__ == "sitecustomize":
    _wait_for_torch()
    _run_the_shadowed_sitecustomize()
