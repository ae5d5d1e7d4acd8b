"""What docs/development.md says of the source."""

import ast
import functools
import re

import pytest

from torchguard.runtime import internals

from ..support import RELEASE, ROOT

PACKAGE = ROOT / "torchguard"
LAYERS = "errors index_errors state runtime explain checks reroute rules hooks debug api cli __init__ __main__".split()  # noqa: SIM905
NOT_TORCHS = {"_replace", "_asdict", "_getframe"}  # the standard library's


@functools.lru_cache(maxsize=None)
def nodes():
    return [(path.relative_to(PACKAGE), list(ast.walk(ast.parse(path.read_text())))) for path in PACKAGE.rglob("*.py")]


def imports(path, tree):
    """The top-level parts of the package that a module imports."""
    for node in tree:
        if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
            yield from [node.module.partition(".")[0]] if node.module else (alias.name for alias in node.names)


def test_the_top_of_the_package_holds_only_the_layers():
    assert {path.with_suffix("").parts[0] for path, _ in nodes()} == set(LAYERS)


def test_a_package_imports_only_from_those_above_it():
    edges = {(path.with_suffix("").parts[0], name) for path, tree in nodes() for name in imports(path, tree)}
    edges = {(user, used) for user, used in edges if used != "__version__"}
    assert ("checks", "explain") in edges
    assert not [(user, used) for user, used in edges if LAYERS.index(used) > LAYERS.index(user)]


def test_the_state_and_the_table_of_limits_need_no_torch():
    def needs_torch(tree):
        return any("torch" in ast.dump(node) for node in tree if isinstance(node, (ast.Import, ast.ImportFrom)))

    free = {str(path) for path, tree in nodes() if not needs_torch(tree)}
    assert {str(path) for path, _ in nodes() if path.parts[0] == "state"} | {
        "reroute/table.py",
        "reroute/limits.py",
    } <= free
    assert "checks/ring.py" not in free


def test_private_torch_names_stay_in_one_package():
    """A private attribute that the package does not define is torch's, and so is a private module's name."""
    own = set(NOT_TORCHS)
    for _, tree in nodes():
        own |= {node.name for node in tree if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
        own |= {node.id for node in tree if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        own |= {node.attr for node in tree if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}

    def is_private(node):
        if isinstance(node, ast.Attribute):
            return node.attr.startswith("_") and not node.attr.endswith("__") and node.attr not in own
        text = getattr(node, "value", None) if isinstance(node, ast.Constant) else getattr(node, "module", None)
        return isinstance(text, str) and bool(re.search(r"torch\._[A-Za-z]", text))

    assert {str(path.parent) for path, tree in nodes() if any(map(is_private, tree))} == {"runtime/internals"}


@pytest.mark.parametrize("name", internals.names.EXPECTED)
def test_private_torch_names_exist(name):
    first, gone = internals.names.EXPECTED[name]
    if not first <= RELEASE < gone:
        pytest.skip("not used on this release")
    assert internals.names.lookup(name) is not None
