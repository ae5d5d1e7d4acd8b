"""Compiled graphs are cached by this, so raise it when their checks change."""

__version__ = "0.5.0"
