"""The form that InvalidInputError takes where torch on the CPU raises IndexError.

It has a module to itself so that tracebacks show the documented name and pickle can still find the class.
"""

from . import errors


class InvalidInputError(errors.InvalidInputError, IndexError):
    """An InvalidInputError that `except IndexError` catches too."""
