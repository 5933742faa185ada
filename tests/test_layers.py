"""Imports point one way."""

import ast
import re
import tomllib
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from itertools import takewhile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"nxp_backend": ROOT / "nxp_backend"} | {f"nxp_backend.{n}": ROOT / n for n in ("converters", "partitioner")}
BASE = {"errors", "files", "groups", "progress", "refusals"}
TORCH = {"torch", "internals"}
HEAVY = {"torch", "torchao", "executorch", "flatbuffers", "ai_edge_litert", "llvmlite"}
BACK_END = {"ir", "targets", "passes", "memory", "tflite", "simulator", "vendor", "program"}
# What each package or top-level module may import. `...` stands for all that is listed before it, and for torch.
ALLOWED = dict.fromkeys(BASE, BASE) | {
    "ir": set(),
    "targets": {"ir"},
    "passes": {"ir", "targets"},
    "memory": {"ir", "targets"},
    "tflite": {"ir", "flatbuffers", "ai_edge_litert"},
    "simulator": {"ir", "tflite", "llvmlite"},
    "vendor": {"ir", "targets", "passes", "memory", "tflite", "simulator", "flatbuffers", "ai_edge_litert"},
    "program": {"ir", "targets", "passes", "memory", "tflite", "vendor"},
    "internals": {"torch", "torchao", "executorch"},
    "fx": {"ir", *TORCH},
    "converters": {"ir", "targets", "simulator", "fx", *TORCH},
    "partitioner": {*BACK_END, "fx", "converters", "executorch", *TORCH},
    "frontend": {"ir", "targets", "fx", "converters", "partitioner", *TORCH},
    "quantizer": {..., "torchao"},
    "accuracy": {...},
    "runtime": {*BACK_END, "frontend", *TORCH},
    "whole": {*BACK_END, "fx", "converters", "partitioner", *TORCH},
    "deploy": {*BACK_END, "runtime", "whole", "internals", "executorch", "flatbuffers", "ai_edge_litert"},
    "report": {*BACK_END, "accuracy", "whole"},
    "recompile": {*BACK_END, "report"},
    "compiled": {...},
    "compilation": {...},
    "compiler": {...},
    "testing": {...},
    "cli": {...},
    "__main__": {"cli"},
    "__init__": set(),
}


def sources():
    for package, folder in FOLDERS.items():
        for path in folder.rglob("*.py"):
            if path.resolve() == path.absolute() or not path.is_relative_to(FOLDERS["nxp_backend"]):
                yield ".".join([package, *path.relative_to(folder).parent.parts]), path


def imports(package, path, for_annotations=True):
    text = path.read_text()
    if not for_annotations:
        text = re.sub(r"^if TYPE_CHECKING:\n( +.*\n)+", "", text, flags=re.MULTILINE)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def module_name(package, path):
    return package if path.stem == "__init__" else f"{package}.{path.stem}"


def test_a_layer_imports_only_those_below_it():
    for package, path in sources():
        layer = [*package.split("."), path.stem][1]
        below = set(takewhile(layer.__ne__, ALLOWED))
        assert ALLOWED[layer] <= below | HEAVY | BASE | {...}
        allowed = ALLOWED[layer] | BASE | {layer} | (below | TORCH if ... in ALLOWED[layer] else set())
        for name in imports(package, path):
            top, *rest = name.split(".")
            if (top == "nxp_backend" and rest) or top in HEAVY:
                assert (rest[0] if top == "nxp_backend" else top) in allowed, f"{path}: {name}"


def test_no_modules_import_each_other():
    """Imports inside functions count. One that only names a type never runs."""
    modules = {module_name(*source): source for source in sources()}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(*source, False)}
        for module, source in modules.items()
    }
    assert set(TopologicalSorter(needs).static_order()) >= modules.keys()


def private_names(package, path):
    """Of other libraries. The names of ATen's operators are what graphs hold, underscore or not."""
    yield from (name for name in imports(package, path) if "._" in name and name.split(".")[0] in HEAVY)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "aten"):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield ast.unparse(node.args[1]).strip("'")
        elif isinstance(node, ast.keyword):
            yield node.arg or ""


def test_private_names_of_pytorch_are_in_one_module():
    ours = {"_replace", "_asdict", "_make", "_fields", "_tab", "_turn"}  # of named tuples, flatbuffers and a global
    for _, path in sources():
        ours.update(re.findall(r"(?:self\.|def )(_\w+)(?:\(self| =|:|,)", path.read_text()))
    found = {
        path.name: names
        for package, path in sources()
        if (names := {name for name in private_names(package, path) if re.search(r"(^|\.)_[a-zA-Z]", name)} - ours)
    }
    assert found.pop("internals.py") and not found


def test_only_benchmarks_import_the_peer():
    others = [(folder, path) for folder in ("tests", "testkit", "examples") for path in (ROOT / folder).rglob("*.py")]
    for package, path in [*sources(), *((f"{folder}.inner", path) for folder, path in others)]:
        assert not any(name.startswith("executorch.backends.nxp") for name in imports(package, path)), path


@pytest.mark.parametrize("folder", ["tests", "benchmarks", "testkit"])
def test_tests_and_benchmarks_share_only_the_testkit(folder):
    for path in (ROOT / folder).rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parent.parts)
        assert {name.split(".")[0] for name in imports(package, path)} & {"tests", "benchmarks"} <= {folder}, path


def test_the_wheel_gets_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {package for package, _ in sources()}
