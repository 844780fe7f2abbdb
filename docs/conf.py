"""The manual as a site. To build it: sphinx-build -W docs build/site"""

import sys
from pathlib import Path

from pygments.lexers import TextLexer
from sphinx.highlighting import lexers

import cydnn

sys.path.append(str(Path(__file__).with_name("_sphinx")))

project = "cydnn"
release = cydnn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
extensions += ["contents", "docstrings", "public_names"]  # in _sphinx/

myst_heading_anchors = 4  # so that a link to a heading works here as it does on a forge
highlight_language = "text"
lexers["csv"] = TextLexer()
default_role = "code"  # docstrings write code in single backticks
smartquotes_action = "D"  # a word in quotes may be a value, so only dashes are changed

add_module_names = False
autodoc_typehints = "none"  # `docstrings` puts each type beside its parameter
autodoc_member_order = "groupwise"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"cydnn {release}"
html_static_path = ["_sphinx/site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
