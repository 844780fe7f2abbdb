"""Prints the requirements of cydnn and of the named extras, each pinned to its floor."""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def requirements_of(extras: list[str]) -> Iterator[str]:
    """Those of the extras, and of the extras that they name."""
    for extra in extras:
        for requirement in PROJECT["optional-dependencies"][extra]:
            if requirement.startswith("cydnn["):
                yield from requirements_of(requirement.removeprefix("cydnn[").rstrip("]").split(","))
            else:
                yield requirement


if __name__ == "__main__":
    for requirement in [*PROJECT["dependencies"], *requirements_of(sys.argv[1:])]:
        print(requirement.replace(">=", "=="))
