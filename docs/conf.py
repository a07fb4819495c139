"""Sphinx settings. Build with ``sphinx-build -W docs docs/_build/html``; it needs no network."""

import os
import shutil
from pathlib import Path

from sphinx.util.logging import getLogger

import embtime

project = "embtime"
copyright = "The embtime developers"
release = embtime.__version__

extensions = ["myst_nb", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
templates_path = ["_templates"]
default_role = "literal"

autosummary_ignore_module_all = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
maximum_signature_line_length = 88
napoleon_google_docstring = False
napoleon_use_param = False  # options that share a description are listed once
napoleon_custom_sections = ["Returns"]  # prose, since the types are in the signatures
toc_object_entries_show_parents = "hide"

myst_heading_anchors = 3
nb_execution_mode = "cache"
nb_execution_raise_on_error = True
nb_execution_timeout = 300
nb_merge_streams = True
os.environ["TQDM_DISABLE"] = "1"  # keeps progress bars out of the tutorials
os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # they are too small to gain from worker processes

html_theme = "furo"
html_title = f"embtime {release}"
html_static_path = ["_static"]
html_css_files = ["tables.css"]

# autosummary cannot see names that load lazily, so these modules are made ordinary ones.
for _module in (embtime.io, embtime.pl):
    vars(_module).update({name: getattr(_module, name) for name in _module.__all__})
    del _module.__dir__

# Sphinx reads only what is below this directory, so the tutorials are copied in.
_DOCS = Path(__file__).parent
shutil.copytree(
    _DOCS.parent / "notebooks",
    _DOCS / "notebooks",
    ignore=lambda _, names: [name for name in names if not name.endswith(".ipynb")],
    dirs_exist_ok=True,
)


def _warn_of_missing_names(app, env):
    documented = env.domains.python_domain.objects
    for top in embtime.__all__:
        inner = getattr(getattr(embtime, top), "__all__", ())
        for name in (top, *(f"{top}.{name}" for name in inner)):
            if f"embtime.{name}" not in documented:
                getLogger(__name__).warning(f"embtime.{name} is not in the API reference")


def setup(app):
    """Fail the build if a public name has no entry."""
    app.connect("env-check-consistency", _warn_of_missing_names)
