"""The layout that docs/architecture.md describes."""

import ast
import graphlib
import re

from support import ROOT

PACKAGE = ROOT / "src/canter"
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def rows():
    """For each file or folder at the top of the package, its row in the page's table."""
    table = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("\n## ")[0]
    places = [
        re.findall(r"`(\w+)(?:\.py|/)`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")
    ]
    return {name: row for row, names in enumerate(places) for name in names}


def imports_of(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in SOURCES else node.module for name in names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & SOURCES.keys() - {"canter"}


def place(module):
    return module.split(".")[1]


def test_few_files_lie_at_the_top():
    assert len([path for path in PACKAGE.iterdir() if path.is_file()]) <= 14


def test_no_import_runs_up_the_table():
    row = rows()
    modules = {name: path for name, path in SOURCES.items() if name not in ("canter", "canter.__main__")}
    assert row.keys() == set(map(place, modules))
    upward = [
        (name, imported)
        for name, path in modules.items()
        for imported in imports_of(path)
        if row[place(imported)] < row[place(name)]
    ]
    assert not upward


def test_no_two_places_import_each_other():
    graph = {}
    for name, path in SOURCES.items():
        if name != "canter":
            graph.setdefault(place(name), set()).update(set(map(place, imports_of(path))) - {place(name)})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_two_files_import_each_other():
    graph = {name: imports_of(path) for name, path in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


NAMED_TUPLES = {"_replace", "_fields", "_make", "_asdict"}  # public, despite the underscore


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLES


def private_names(tree):
    """Names with an underscore that it reads from other objects or imports from torch."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            yield from [
                each.value for each in node.args[1:2] if isinstance(each, ast.Constant) and is_private(each.value)
            ]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            yield from [
                part
                for path in paths
                if path[0] == "torch"
                for part in path
                if is_private(part) or part == "experimental"
            ]


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_private_names_of_other_libraries_are_used_in_one_folder():
    trees = {
        name: ast.parse(path.read_text()) for name, path in SOURCES.items() if not name.startswith("canter.private")
    }
    own = {name for tree in trees.values() for name in own_names(tree)}
    assert not [(module, name) for module, tree in trees.items() for name in private_names(tree) if name not in own]
