"""The source of what a frame is running, as a syntax tree."""

from __future__ import annotations

import ast
import itertools
import linecache
from types import FrameType
from typing import NamedTuple

from ..state.faults import unless_it_fails
from .stack import Site

_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript)


class Span(NamedTuple):
    start: tuple[int, int]  # a line and a column
    end: tuple[int, int]


class Place(NamedTuple):
    """Where a frame was when the error passed. By now it may have gone on to a `finally` or to the end of a `with`."""

    frame: FrameType
    line: int
    instruction: int

    @property
    def site(self) -> Site:
        return Site(self.frame.f_code.co_filename, self.line)


def enclosing_statements(place: Place) -> list[ast.stmt]:
    """Outermost first. There are none without the source."""
    text = "".join(linecache.getlines(place.site.file, place.frame.f_globals))
    node = unless_it_fails(lambda: ast.parse(text))
    found: list[ast.stmt] = []
    while isinstance(node, ast.AST):
        found += [node] if isinstance(node, ast.stmt) else []
        inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        node = next((child for child in inner if _spans(child, place.line)), None)  # type: ignore[assignment]
    return found


def _spans(node: ast.AST, line: int) -> bool:
    if not hasattr(node, "lineno"):  # as a `case` of a `match`
        return any(_spans(child, line) for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))
    return bool(node.lineno <= line <= node.end_lineno)  # type: ignore[attr-defined]


class Running(NamedTuple):
    expressions: list[ast.AST]  # of the whole statement, without any block below it
    operation: ast.AST | None  # the call or the operator that was running, where that is known


def running_at(place: Place) -> Running:
    statements = enclosing_statements(place)
    if not statements:
        return Running([], None)
    statement = statements[-1]
    parts = (ast.expr, ast.withitem)
    expressions: list[ast.AST] = [child for child in ast.iter_child_nodes(statement) if isinstance(child, parts)]
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):  # a name that is about to be bound still has its old value
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        expressions = [part for part in expressions if part not in targets or isinstance(part, ast.Subscript)]
    elif isinstance(statement, ast.For):
        expressions = [statement.iter]
    operations = [node for part in expressions for node in ast.walk(part) if isinstance(node, _OPERATIONS)]
    if (span := _span_of(place)) is not None:
        operations = [node for node in operations if _is_at(node, span)]
    return Running(expressions, operations[0] if len(operations) == 1 else None)


def _is_at(node: ast.expr, span: Span) -> bool:
    """A method call that is split over lines is said to start at the method's name."""
    start = (node.lineno, node.col_offset)
    return (node.end_lineno, node.end_col_offset) == span.end and (
        start == span.start or (isinstance(node, ast.Call) and node.lineno < span.start[0])
    )


def _span_of(place: Place) -> Span | None:
    """Python knows the columns of an instruction from 3.11."""
    positions = getattr(place.frame.f_code, "co_positions", None)
    if positions is None or place.instruction < 0:
        return None
    line, end_line, column, end_column = next(itertools.islice(positions(), place.instruction // 2, None))
    return None if column is None else Span((line, column), (end_line, end_column))
