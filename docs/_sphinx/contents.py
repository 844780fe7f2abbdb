"""Makes the site's contents from plain links, so that the same pages lead the way on a forge.

Each section of index.md is a part of the sidebar, with the pages that it links to. The pages in
`FOLDERS` hold those of their folder that they link to.
"""

import os
import re

from sphinx.application import Sphinx
from sphinx.project import Project

FOLDERS = {"reference": "api/", "migrating": "migrating/"}
RENAMED = {"search": "plans"}  # Sphinx writes its own search.html, over a page of that name


class RenamingProject(Project):
    def path2doc(self, filename: str | os.PathLike[str]) -> str | None:
        page = super().path2doc(filename)
        return RENAMED.get(page, page)


def rename_pages(app: Sphinx) -> None:
    app.project = app.env.project = RenamingProject(app.srcdir, app.config.source_suffix)


def linked_pages(text: str, folder: str = "") -> list[str]:
    pages = dict.fromkeys(re.findall(rf"\]\(({folder}[\w.-]+)\.md\)", text))
    return [RENAMED.get(page, page) for page in pages]


def toctree(pages: list[str], caption: str = "") -> str:
    options = [":hidden:", f":caption: {caption}"] if caption else [":hidden:"]
    return "\n".join(["", "```{toctree}", *options, *pages, "```", ""])


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    if page == "index":
        introduction, *sections = source[0].split("\n## ")
        trees = [toctree(linked_pages(text), text.partition("\n")[0]) for text in sections]
        source[0] = "\n## ".join([introduction + "".join(trees), *sections])
    elif page in FOLDERS:
        title, _, text = source[0].partition("\n")
        source[0] = f"{title}\n{toctree(linked_pages(text, FOLDERS[page]))}{text}"


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("builder-inited", rename_pages)
    app.connect("source-read", add_contents)
    return {"parallel_read_safe": True}
