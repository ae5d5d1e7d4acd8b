"""Runs at the start of every Python process under `torchguard run`, and guards it once it imports torch."""

import importlib
import os
import sys


def _guard(torch: object) -> None:
    try:
        from torchguard.cli import process
    except ImportError as error:
        print(f"torchguard: {sys.executable} runs unguarded: {error}", file=sys.stderr)
    else:
        process.guard_this_process()


def _wait_for_torch() -> None:
    try:
        import wrapt
    except ImportError:  # some other Python that the script has started
        return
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
