"""The source of what a frame is running, as a syntax tree."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple

from ..runtime.stack import Site
from ..state.internal_errors import unless_it_fails

_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_OPERATIONS = (ast.Call, ast.BinOp, ast.Compare, ast.Subscript)
_SCOPES: dict[str, type[ast.expr]] = {  # by the name of their code
    "<lambda>": ast.Lambda,
    "<listcomp>": ast.ListComp,
    "<setcomp>": ast.SetComp,
    "<dictcomp>": ast.DictComp,
    "<genexpr>": ast.GeneratorExp,
}


class SourceRange(NamedTuple):
    start: tuple[int, int]  # a line and a column
    end: tuple[int, int]


class Place(NamedTuple):
    """Where a frame was when the error passed. By now it may have gone on to a `finally` or to the end of a `with`."""

    frame: FrameType
    line: int
    instruction: int

    @classmethod
    def of(cls, running: FrameType) -> Place:
        return cls(running, Site.of(running).line, running.f_lasti)

    @property
    def site(self) -> Site:
        return Site(self.frame.f_code.co_filename, self.line)


def enclosing_statements(place: Place) -> list[ast.stmt]:
    """Outermost first. There are none without the source."""
    node: Any = _tree_of(place)
    span = _span_of(place)
    found: list[ast.stmt] = []
    while isinstance(node, ast.AST):
        found += [node] if isinstance(node, ast.stmt) else []
        inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        on_the_line: list[Any] = [child for child in inner if _spans(child, place.line)]
        if span is not None and on_the_line[1:]:  # statements that semicolons divide
            on_the_line = [child for child in on_the_line if isinstance(child, ast.stmt) and _encloses(child, span)]
        node = on_the_line[0] if on_the_line else None
    return found


def _tree_of(place: Place) -> ast.AST | Exception:
    return _parsed("".join(linecache.getlines(place.site.file, place.frame.f_globals)))


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> ast.AST | Exception:
    return unless_it_fails(lambda: ast.parse(text))


def assignments_before(place: Place) -> list[tuple[Place, ast.Assign | ast.AugAssign]]:
    """In the same function, or at the top level. The latest comes first."""
    scopes = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    around = [_tree_of(place), *(each for each in enclosing_statements(place) if isinstance(each, scopes))]
    waiting, found = list(getattr(around[-1], "body", ())), []
    while waiting:
        statement = waiting.pop()
        if isinstance(statement, (ast.Assign, ast.AugAssign)) and statement.lineno < place.line:
            found.append((Place(place.frame, statement.lineno, -1), statement))
        elif not isinstance(statement, (*scopes, ast.expr)):
            waiting += ast.iter_child_nodes(statement)
    return sorted(found, key=lambda each: (each[1].lineno, each[1].col_offset), reverse=True)


def is_in_a_loop(place: Place) -> bool:
    return any(isinstance(statement, (ast.For, ast.AsyncFor, ast.While)) for statement in enclosing_statements(place))


def names_at_work(place: Place, with_loops: bool) -> set[str]:
    """The function's arguments, the variables of the loops around the statement, and those in the statement."""
    code, statements = place.frame.f_code, enclosing_statements(place)
    loops = [each for each in statements if with_loops and isinstance(each, (ast.For, ast.AsyncFor))]
    parts: list[ast.AST] = [loop.target for loop in loops]
    parts += _evaluated_in(statements[-1]) if statements else []
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + bin(code.co_flags & _STARS).count("1")]
    return {*arguments, *(node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name))}


def may_bind_again(place: Place, name: str) -> bool:
    """Whether the frame can have given the name another value since it was there."""
    stores = (
        step for step in dis.Bytecode(place.frame.f_code) if "STORE" in step.opname and name in step.argrepr.split(", ")
    )
    return any(step.offset > place.instruction or is_in_a_loop(place) for step in stores)


def of_the_loop_or_function(place: Place) -> tuple[str, bool]:
    """The source of the innermost around the place, or else of the file; and whether it is a loop."""
    lines = linecache.getlines(place.site.file, place.frame.f_globals)
    for each in reversed(enclosing_statements(place)):
        if isinstance(each, (ast.For, ast.AsyncFor, ast.While, ast.FunctionDef, ast.AsyncFunctionDef)):
            return "".join(lines[each.lineno - 1 : each.end_lineno]), not hasattr(each, "args")
    return "".join(lines), False


def cleanup_after(place: Place) -> str:
    """The source of the `except` and `finally` blocks that the frame has been through since it was there."""
    if place.frame.f_lasti == place.instruction:
        return ""
    tries = (each for each in enclosing_statements(place) if isinstance(each, ast.Try))
    around = (each for each in tries if any(_spans(statement, place.line) for statement in each.body))
    blocks: list[Any] = [part for each in around for part in (*each.handlers, *each.finalbody)]
    lines = (line for part in blocks for line in range(part.lineno, part.end_lineno + 1))
    return "\n".join(place.site._replace(line=line).source() for line in lines if line <= place.frame.f_lineno)


def _spans(node: ast.AST, line: int) -> bool:
    if not hasattr(node, "lineno"):  # as a `case` of a `match`
        return any(_spans(child, line) for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))
    return bool(node.lineno <= line <= node.end_lineno)  # type: ignore[attr-defined]


class Running(NamedTuple):
    expressions: list[ast.AST]  # of the whole statement, without any block below it
    operation: ast.AST | None  # the call or the operator that was running, where that is known


def running_at(place: Place) -> Running:
    statements, span = enclosing_statements(place), _span_of(place)
    expressions = _evaluated_in(statements[-1]) if statements else []
    if scope := _SCOPES.get(place.frame.f_code.co_name):
        candidates = (node for part in expressions for node in ast.walk(part) if isinstance(node, scope))
        own = [node for node in candidates if _spans(node, place.line) and (span is None or _encloses(node, span))]
        expressions = list(ast.iter_child_nodes(own[-1])) if own and (span or len(own) == 1) else []
    operations = [node for part in expressions for node in _in_this_scope(part) if isinstance(node, _OPERATIONS)]
    if span is not None:
        operations = [node for node in operations if _is_at(node, span)]
    return Running(expressions, operations[0] if len(operations) == 1 else None)


def _evaluated_in(statement: ast.stmt) -> list[ast.AST]:
    """Without the names that it is about to bind, which still have their old values."""
    if isinstance(statement, ast.For):
        return [statement.iter]
    parts = [child for child in ast.iter_child_nodes(statement) if isinstance(child, (ast.expr, ast.withitem))]
    if not isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return list(parts)
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [part for part in parts if part not in targets or isinstance(part, ast.Subscript)]


def has_its_own_names(node: ast.AST) -> bool:
    return type(node) in _SCOPES.values()


def _in_this_scope(node: ast.AST) -> Iterator[ast.AST]:
    if not has_its_own_names(node):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _in_this_scope(child)


def _encloses(node: ast.expr | ast.stmt, span: SourceRange) -> bool:
    return (node.lineno, node.col_offset) <= span.start and span.end <= (node.end_lineno or 0, node.end_col_offset or 0)


def _is_at(node: ast.expr, span: SourceRange) -> bool:
    """A method call that is split over lines is said to start at the method's name."""
    start = (node.lineno, node.col_offset)
    return (node.end_lineno, node.end_col_offset) == span.end and (
        start == span.start or (isinstance(node, ast.Call) and node.lineno < span.start[0])
    )


def _span_of(place: Place) -> SourceRange | None:
    """Python knows the columns of an instruction from 3.11."""
    positions = getattr(place.frame.f_code, "co_positions", None)
    if positions is None or place.instruction < 0:
        return None
    line, end_line, column, end_column = next(itertools.islice(positions(), place.instruction // 2, None))
    return None if column is None else SourceRange((line, column), (end_line, end_column))


def raises_only_failing_exits(files: Iterable[str]) -> bool:
    """Whether they have a `raise SystemExit`, and each that could run in an `except` plainly gives a failure."""
    trees = (_parsed("".join(linecache.getlines(file))) for file in files)
    statuses: list[ast.expr | None] = []
    for tree in (tree for tree in trees if isinstance(tree, ast.AST)):
        bodies = (node for node in ast.walk(tree) if isinstance(node, (ast.ExceptHandler, ast.FunctionDef)))
        for raised in (node.exc for body in bodies for node in ast.walk(body) if isinstance(node, ast.Raise)):
            if getattr(getattr(raised, "func", raised), "id", None) == "SystemExit":
                statuses.append(next(iter(getattr(raised, "args", ())), None))
    return bool(statuses) and all(
        isinstance(each, ast.JoinedStr) or (isinstance(each, ast.Constant) and each.value) for each in statuses
    )
