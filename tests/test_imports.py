"""Imports run one way, also those inside functions."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

PROJECTS = Path(__file__).parents[1] / "projects"
# A part of gnas may import itself, and the rows below its own.
LAYERS = [
    {"cli"},
    {"study"},
    {"engine", "deploy"},
    {"report"},
    {"model_file"},
    {"config"},
    {"defaults"},
    {"modeling", "evaluation"},
    {"data"},
    {"nas", "runtime"},
]


def name_of(path):
    return ".".join(path.relative_to(PROJECTS).with_suffix("").parts[1:]).removesuffix(".__init__")


FILES = {
    name_of(path): path
    for package in ("GNAS/gnas", "RecipNorm/recipnorm")
    for path in (PROJECTS / package).rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = name_of(path.with_name("__init__.py"))
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else base for name in names)


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}


def imports_from(package):
    modules = (module for module in IMPORTS if f"{module}.".startswith(f"{package}."))
    return [(module, name) for module in modules for name in IMPORTS[module]]


def test_each_part_of_gnas_imports_only_those_below_it():
    # The package itself hands out names from every part, so it counts as the top.
    rows = {"": -1} | {part: row for row, parts in enumerate(LAYERS) for part in parts}
    upwards = []
    for module, name in imports_from("gnas"):
        own, (top, part) = f"{module}.".split(".")[1], f"{name}.".split(".")[:2]
        if top == "gnas" and part != own and rows[part] <= rows[own]:
            upwards.append((module, name))
    assert upwards == []


def test_recipnorm_and_the_search_space_stand_without_detectron2():
    barred = {"recipnorm": {"detectron2", "gnas"}, "gnas.nas": {"detectron2"}}
    for package, names in barred.items():
        assert [pair for pair in imports_from(package) if pair[1].split(".")[0] in names] == []


def test_no_module_imports_itself_through_others():
    order = TopologicalSorter({module: names & FILES.keys() for module, names in IMPORTS.items()})
    assert set(order.static_order()) == set(FILES)  # a circle raises, and is named
