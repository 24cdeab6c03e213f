"""The folders are layers: a module imports from its own or a lower one, and never in a cycle."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import jaxcdf

PACKAGE = Path(jaxcdf.__file__).parent
LAYERS = (
    "diagnostics datasets core.numerics core.results core.sample core.validation core.grid "
    "core.cycles core.user_functions core.tracing core.smoothing core.dependence core.censoring "
    "core.cross_validation core.estimators core.pipeline "
    "core.bands core.inference core.api inputs output storage frontend simulation cli sklearn"
)


def list_imports():
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("[!_]*.py")
    }
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                graph[name] |= {source, *(f"{source}.{a.name}" for a in node.names)} & set(modules)
    return graph


def get_layer_index(module):
    return next(k for k, layer in enumerate(LAYERS.split()) if module.startswith(f"jaxcdf.{layer}"))


def test_imports_only_point_down():
    graph = list_imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 50  # it raises at a cycle
    assert [
        (a, b) for a in graph for b in graph[a] if get_layer_index(b) > get_layer_index(a)
    ] == []


def test_statistical_code_never_queries_the_backend():
    directories = "smoothing", "dependence", "cross_validation", "estimators", "bands", "inference"
    paths = [path for name in directories for path in (PACKAGE / "core" / name).rglob("*.py")]
    paths += [
        PACKAGE / "core" / f"{name}.py" for name in ("sample", "grid", "censoring", "pipeline")
    ]
    pattern = re.compile(
        r"is_numpy_active|is_traced|is_staged|Tracer|prefers_loops|default_backend"
    )
    matches = {path.name for path in paths if pattern.search(path.read_text("utf-8"))}
    assert not matches
