"""Declaring a rule on values: a function that lists an op's conditions, and what the compiled front may pass."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Sequence

from ..messages.kinds import Kind
from ..runtime.calls import Rule
from .conditions import Condition


class Range(NamedTuple):
    """It stands for one condition, on int32 or int64 values. The strings but `argument` are the rule's parameters."""

    kind: Kind
    argument: str  # as the message calls it
    values: str  # a tensor, or a list that has a tensor, a mask or None for each dimension
    size_of: str | None = None  # the values lie in [0, n), where n is a size of this tensor
    dim: int = 0
    dim_in: str | None = None  # in place of `dim`
    wraps: bool = False  # in [-n, n)
    may_equal_the_size: bool = False
    ignore_in: str | None = None
    ascends: bool = False
    # The rest goes only into a record, which has to be the one that the condition would give.
    shows_subject: bool = True
    shows_dim: bool = False
    never_read: tuple[int, ...] = ()
    last_is_unread_if: str | None = None


class FastPath(NamedTuple):
    """A rule's conditions as data. It may only be stricter than its rule, which gets every call that it stops."""

    ranges: Sequence[Range]  # in the order of the rule's conditions
    unless: Sequence[Callable[[], bool]] = ()  # if one is true, the conditions on a GPU may be others than these
    has_assert: bool = True


Conditions = Callable[..., Iterable[Condition]]


def value_rule(name: str, ops: str, reads: str, **options: Any) -> Callable[[Conditions], ValueRule]:
    """Declare a rule on values. The function takes the op's arguments, and yields nothing if torch would reject their
    rank, shape or dtype. `reads` names those whose values it reads; in compiled code the others arrive as TensorMeta.
    """
    return lambda conditions: ValueRule(name, ops, conditions, reads, **options)


class ValueRule(Rule):
    """Its options:

    cpu_checks: the CPU kernel safely rejects every bad value. Unless it writes to an argument, that kernel then is
        the check, and the conditions only explain its error.
    always_syncs: the GPU kernel has no assert for some bad value, so a record of it would never be read.
    reshaped: the op gets a reshaped view of what the user passed.
    calls: rules whose ops this op calls. Where it is skipped, its hook keeps them from checking in its place.
    above_autograd: the op is made of others, so it is hooked before torch takes it apart.
    takes_sparse: it also concerns sparse COO tensors.
    waits_for_import: the library whose ops these are.
    behind: a fallback rule for the same ops. An op has one hook, so that rule is served by this one's.
    fast_path: its conditions as data, by which the compiled front passes the ordinary calls.
    """

    checks_values = True

    def __init__(
        self,
        name: str,
        ops: str,
        conditions: Conditions,
        reads: str,
        *,
        cpu_checks: bool = False,
        always_syncs: bool = False,
        reshaped: bool = False,
        above_autograd: bool = False,
        takes_sparse: bool = False,
        calls: str = "",
        waits_for_import: str = "",
        behind: Any = None,
        fast_path: FastPath | None = None,
    ) -> None:
        super().__init__(name, ops, conditions)
        self.reads, self.calls = reads.split(), frozenset(calls.split())
        self.cpu_checks, self.always_syncs, self.reshaped = cpu_checks, always_syncs, reshaped
        self.above_autograd, self.takes_sparse = above_autograd, takes_sparse
        self.waits_for_import = tuple(waits_for_import.split())
        self.behind: Rule | None = behind
        self.fast_path = fast_path


def explicit_rule(name: str, schema: str, reads: str) -> Callable[[Conditions], ExplicitRule]:
    """As `value_rule`. `schema` lists the function's arguments for the op that stands for it in a compiled graph."""
    return lambda conditions: ExplicitRule(name, schema, conditions, reads)


class ExplicitRule(ValueRule):
    """Python code asks for it, ahead of a kernel that torch's dispatcher never sees."""

    is_explicit = True

    def __init__(self, name: str, schema: str, conditions: Conditions, reads: str) -> None:
        self.op_name = conditions.__name__  # also in messages
        self.schema, self.op_path = schema, f"torch.ops.torchguard.{self.op_name}.default"
        super().__init__(name, f"torchguard::{self.op_name}", conditions, reads)


class LibraryFunction(NamedTuple):
    """A function of someone else's, ahead of which an explicit rule is asked for."""

    rule: ExplicitRule
    places: str  # each is module:path
    passes: dict[str, str]  # for an argument of the rule, the function's parameter
    others: str  # its other parameters. One that is not listed might change what is valid, so the call goes unchecked
    imported_by: str = ""  # a module that calls the function through a name of its own
    split_by: str = ""  # a parameter that, unless it is None, splits the vocabulary over ranks
    is_optional: bool = False  # only some releases have it
    if_false_in: str = ""  # the check is due if it returns False to this caller, whose variables `passes` then names
