"""Writes every generated page, and the listing of signatures. Run: python tests/regenerate.py"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "include"))

import headlines
from cli import kinds_page
from migration import page
from released import surface

from generator import listing
from support import ROOT, tables


def files():
    """The text of each, by its path."""
    functions = {ROOT / "docs" / "functions.md": listing.page(tables(None))}
    kinds = {kinds_page.PAGE: kinds_page.current()}
    return functions | kinds | surface.files() | page.pages() | headlines.files()


if __name__ == "__main__":
    for path, text in files().items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
            print(f"wrote {path.resolve().relative_to(ROOT)}")
