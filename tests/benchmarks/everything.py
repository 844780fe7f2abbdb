"""Runs each benchmark in a process of its own, and prints it as docs/performance.md has it."""

import argparse
import ast
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs" / "performance.md"
# Each script's section. Its docstring gives the method.
TITLES = {
    "resnet50": "ResNet-50 inference",
    "training": "Training in PyTorch",
    "changing_lengths": "A transformer whose length changes",
    "hard": "Layers that cuDNN runs badly",
    "attention": "Attention",
    "norms": "Layer, RMS and group norm",
    "search_quality": "Search",
    "own_choices": "A program's own choices",
    "host_time": "Host time of one call",
    "ported_step": "A ported program",
    "first_call": "Checking an engine",
    "kernels": "Kernels",
    "batch_norm": "Batch normalisation",
    "rnn": "RNNs",
    "blas": "cuBLAS",
    "sparse": "Sparse products",
    "solver": "Least squares",
    "pointers": "Typed pointers on several streams",
    "start_time": "Starting",
    "log_reading": "Reading logs",
}


def section(name, tables):
    method = ast.get_docstring(ast.parse((HERE / f"{name}.py").read_text()))
    return f"## {TITLES[name]}\n\n`{name}.py`. {method}\n{tables}"


def replaced(page, name, text):
    """The page with another text for a script's section."""
    head, *sections = re.split(r"\n(?=## )", page)
    known = {each.partition("\n")[0][3:]: each for each in sections} | {TITLES[name]: text}
    return "\n".join([head, *(known[title] for title in TITLES.values() if title in known)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(TITLES)}; by default all")
    parser.add_argument("--write", action="store_true", help="put the results into the page too")
    arguments, failed = parser.parse_args(), []
    if unknown := [name for name in arguments.names if name not in TITLES]:
        parser.error(f"there is no benchmark {unknown[0]}")
    for name in arguments.names or TITLES:
        run = subprocess.run([sys.executable, HERE / f"{name}.py"], stdout=subprocess.PIPE, text=True)
        print(text := section(name, run.stdout), flush=True)
        if run.returncode:
            failed.append(name)
        elif arguments.write:
            PAGE.write_text(replaced(PAGE.read_text(), name, text))
    if arguments.write:
        print("Run tests/regenerate.py to bring the README's figures up to date.", file=sys.stderr)
    return f"these failed, and were not written: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
