"""The manual's examples and the notebooks run."""

import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pictures
import pytest

import jaxcdf
from jaxcdf import core, simulation
from jaxcdf.sklearn import DistributionRegressor

ROOT = Path(__file__).parent.parent
PUBLIC = {
    name: getattr(module, name) for module in (jaxcdf, simulation) for name in module.__all__
} | {f"core.{name}": getattr(core, name) for name in core.__all__}
PUBLIC |= {"engel": jaxcdf.datasets.engel, "DistributionRegressor": DistributionRegressor}


def list_public_functions():
    """Every public function, and the methods of the classes that users do not subclass."""
    yield from ((name, value) for name, value in PUBLIC.items() if inspect.isfunction(value))
    for kind in ("Fit", "Band", "CrossValidation", "Results", "Model", "DistributionRegressor"):
        for name, method in inspect.getmembers(PUBLIC[kind], callable):
            is_public = (
                str(getattr(method, "__module__", "")).startswith("jaxcdf") and name[0] != "_"
            )
            is_inner = kind == "Model" and not inspect.ismethod(method)
            if is_public and not is_inner and ":meta private:" not in (method.__doc__ or ""):
                yield f"{kind}.{name}", method


def test_every_public_function_describes_its_parameters_and_result():
    functions = dict(list_public_functions())
    assert {"fit", "core.cdf", "Fit.cdf_band", "Model.from_numpy"} <= functions.keys()
    for name, function in functions.items():
        text = inspect.getdoc(function)
        assert "Returns\n---" in text and ">>> " in text and not re.search(r"^{", text, re.M), name
        listed = " ".join(re.findall(r"^([\w*, ]+?)(?: : .*)?$", text, re.M))
        for parameter in inspect.signature(function).parameters.values():
            assert parameter.name in {"self", *re.findall(r"\w+", listed)}, (name, parameter.name)
            assert parameter.kind is not parameter.VAR_KEYWORD or name in (
                "Results.sample",
                "simulate",
            ), name


def test_every_public_class_and_method_has_a_docstring():
    for name, kind in PUBLIC.items():
        if inspect.isclass(kind) and kind is not core.Options:
            assert ">>> " in kind.__doc__ or issubclass(kind, jaxcdf.JaxcdfWarning), name
            for member in (member for member in vars(kind) if member[0] != "_"):
                value = getattr(kind, member)
                assert not inspect.isroutine(value) or inspect.getdoc(value), (name, member)


def test_defaults_that_signatures_show_are_the_real_ones():
    def documented(function):
        parameters = inspect.signature(function).parameters.values()
        return {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.kind is parameter.KEYWORD_ONLY
        }

    x, y = jaxcdf.datasets.engel().to_numpy().T
    assert core.mean(x, y, 200, 900, **documented(core.mean)) == core.mean(x, y, 200, 900)
    fit = jaxcdf.fit(x, y, **documented(jaxcdf.fit))
    assert (
        fit.mean_band(900, **documented(fit.mean_band)).upper
        == jaxcdf.fit(x, y).mean_band(900).upper
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(pictures.blocks, pictures.PAGES)], ids=lambda p: p.stem)
def test_examples_print_and_draw_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for documented, printed, picture in pictures.run(page):
        assert not documented or documented.split() == printed.split()
        assert not picture or plt.get_fignums(), picture


def test_pictures_are_small_and_each_is_shown():
    text = " ".join(page.read_text("utf-8") for page in pictures.PAGES)
    files = {path.name: path.stat().st_size for path in ROOT.glob("docs/pictures/*")}
    assert set(re.findall(r"pictures/([\w-]+\.png)", text)) == files.keys()
    assert max(files.values()) < 80_000


def test_readme_links_to_pages_that_exist():
    links = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text("utf-8"))
    assert len(links) > 10 and [link for link in links if not (ROOT / link).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run_and_draw(path, monkeypatch):
    monkeypatch.setenv("JAXCDF_REPLICATES", "6")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=path.parent, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
