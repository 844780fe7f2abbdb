"""The folders that a file needs on its include path, as far as the files that were read can tell."""

from __future__ import annotations

import os
import re
from collections import defaultdict

_INCLUDE = re.compile(r'#[ \t]*include[ \t]*["<]([^">\r\n]{1,256})[">]')
# A program's own header of such a name must not hide the C library's.
_OF_THE_C_LIBRARY = re.compile(r"(assert|ctype|errno|float|limits|math|std\w+|string|threads|time)\.h")


class Includes:
    """Which file includes which."""

    def __init__(self) -> None:
        self._headers: dict[str, set[str]] = {}
        self._by_base_name: dict[str, list[str]] = defaultdict(list)
        self._folders: dict[str, list[str]] = {}

    def add(self, file: str, text: str) -> None:
        """Note a file, and the headers that it names."""
        path = os.path.normpath(file)
        self._headers[path] = {x for x in _INCLUDE.findall(text) if not _OF_THE_C_LIBRARY.fullmatch(x)}
        self._by_base_name[os.path.basename(path)].append(path)

    def folders_for(self, file: str) -> list[str]:
        """The folders of a file's headers, and of theirs. Ask only once every file has been added."""
        if file not in self._folders:
            self._folders[file] = self._search(os.path.normpath(file))
        return self._folders[file]

    def _search(self, file: str) -> list[str]:
        folders, waiting, seen = set(), [file], {file}
        while waiting:
            including = waiting.pop()
            for header in self._headers[including]:
                path = os.path.normpath(os.path.join(os.path.dirname(including), header))
                if path not in self._headers:
                    namesakes = self._by_base_name[os.path.basename(header)]
                    fitting = [x for x in namesakes if f"/{x}".endswith(f"/{header}")]
                    if not fitting:
                        continue
                    path = min(
                        fitting, key=lambda x: os.path.relpath(x, file).count("/")
                    )  # the nearest
                    folders.add(os.path.normpath(path.removesuffix(header)))
                if path not in seen:
                    seen.add(path)
                    waiting.append(path)
        return sorted(folders)
