"""Build the manual with `sphinx-build -W docs site`."""

import jaxcdf

project, release, copyright = "jaxcdf", jaxcdf.__version__, "the jaxcdf authors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", f"jaxcdf {release}"
default_role = "py:obj"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"


def _is_field(app, what, name, member, skip, options):
    """A named tuple's fields are described in its own docstring."""
    return (getattr(member, "__doc__", None) or "").startswith("Alias for field") or None


def setup(app):
    app.connect("autodoc-skip-member", _is_field)
