"""What docs/contributing.md says of the source."""

import ast
import functools
import re
import shutil

import pytest

import torchguard
from torchguard import lifecycle
from torchguard.runtime import internals

from ..support import RELEASE, ROOT, output_of

PACKAGE = ROOT / "torchguard"
GUARD = """version errors index_errors frames state runtime introspect messages features checks failures reroute rules
front hooks""".split()  # noqa: SIM905
FEATURES = ["samples", *sorted({*lifecycle.FEATURES, "scanning"} - {"samples"})]
LAYERS = [*GUARD, *FEATURES, "lifecycle", "api", "cli", "__init__", "__main__"]
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_getframe", "_current_frames", "_exit"}  # the standard library's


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


def edges():
    return {(path.with_suffix("").parts[0], name) for path, tree in nodes() for name in imports(path, tree)}


def test_a_package_imports_only_from_those_above_it():
    assert ("checks", "messages") in edges()
    assert not [(user, used) for user, used in edges() if LAYERS.index(used) > LAYERS.index(user)]


def test_a_feature_builds_on_no_other_but_samples():
    assert {used for user, used in edges() if user in FEATURES and used in FEATURES and user != used} == {"samples"}


@pytest.mark.parametrize("name", sorted(set(lifecycle.FEATURES) - {"samples"}))
def test_deleting_a_feature_takes_its_folder_and_its_name_in_one_line(tmp_path, name):
    copy = shutil.copytree(PACKAGE, tmp_path / "torchguard", ignore=shutil.ignore_patterns(name))
    assert not (copy / name).exists()
    wiring = copy / "lifecycle.py"
    wiring.write_text(wiring.read_text().replace(f'"{name}", ', "").replace(f', "{name}"', ""))
    program = """
        import torch, torchguard
        torchguard.enable()
        try:
            torch.nn.functional.cross_entropy(torch.zeros(2, 3), next(iter(torch.utils.data.DataLoader([0, 7], 2))))
        except torchguard.InvalidInputError as error:
            print(torchguard.__file__, error.samples)
    """
    assert output_of(program, cwd=tmp_path) == f"{copy / '__init__.py'} (1,)"


def test_no_module_hides_a_public_name():
    """Importing `torchguard.scan` would replace the function of that name."""
    assert "scan" in torchguard.__all__ and not set(LAYERS) & set(torchguard.__all__)


def test_no_two_classes_share_a_name():
    names = [node.name.lstrip("_") for _, tree in nodes() for node in tree if isinstance(node, ast.ClassDef)]
    assert {name for name in names if names.count(name) > 1} == {"InvalidInputError"}  # as stored pickles have it


def test_the_state_and_the_table_of_known_bugs_need_no_torch():
    def needs_torch(tree):
        imports = (ast.dump(node) for node in tree if isinstance(node, (ast.Import, ast.ImportFrom)))
        return any("'torch" in names for names in imports)

    free = {str(path) for path, tree in nodes() if not needs_torch(tree)}
    assert {str(path) for path, _ in nodes() if path.parts[0] == "state"} | {
        "reroute/table.py",
        "reroute/known_bugs.py",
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


@pytest.mark.parametrize(
    "attribute, home",
    [
        ("f_locals", "frames.py"),
        ("get_referents", "introspect/objects.py introspect/heap.py"),  # for names, and for garbage
        ("get_objects", "introspect/heap.py"),
        ("next_functions", "runtime/internals/autograd.py"),
        ("named_modules", ""),
    ],
)
def test_each_way_of_reading_a_program_has_one_home(attribute, home):
    users = {str(path) for path, tree in nodes() if any(getattr(node, "attr", None) == attribute for node in tree)}
    assert users == set(home.split())


@pytest.mark.parametrize("name", internals.names.EXPECTED)
def test_private_torch_names_exist(name):
    first, gone = internals.names.EXPECTED[name]
    if not first <= RELEASE < gone:
        pytest.skip("not used on this release")
    assert internals.names.lookup(name) is not None


def import_graph():
    """For each module, those of the package that it imports: at its top, in a function, or for type checking."""
    modules = {path.with_suffix("").parts: tree for path, tree in nodes()}

    def module_at(parts):
        return next((name for name in (parts, (*parts, "__init__")) if name in modules), None)

    graph = {}
    for module, tree in modules.items():
        graph[module] = set()
        for node in tree:
            if isinstance(node, ast.ImportFrom) and node.level:
                call_site = (*module[: len(module) - node.level], *(node.module.split(".") if node.module else ()))
                graph[module] |= {module_at((*call_site, alias.name)) or module_at(call_site) for alias in node.names}
    return graph


def modules_in_cycles(graph):
    """What is left after taking away, again and again, the modules that import nothing or that nothing imports."""
    left = set(graph)
    while True:
        imported = {used for module in left for used in graph[module]}
        ends = {module for module in left if module not in imported or not graph[module] & left}
        if not ends:
            return left
        left -= ends


def test_no_module_imports_itself_in_a_cycle():
    graph, enforcing, handlers = import_graph(), ("checks", "enforcing"), ("checks", "handlers")
    assert not modules_in_cycles(graph)
    graph[enforcing].add(handlers)
    assert modules_in_cycles(graph) == {enforcing, handlers}
