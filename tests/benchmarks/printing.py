"""The benchmarks print Markdown tables. What only shows progress goes to standard error."""

import sys


def row(*cells):
    print(
        "|",
        " | ".join(str(cell).replace("|", "\\|").replace("*", "\\*") for cell in cells),
        "|",
        flush=True,
    )


def table(title, machine, columns):
    print(f"\n**{title}** ({machine})\n")
    row("", *columns)
    print("|---" * (1 + len(columns)) + "|")


def progress(text):
    print(text, file=sys.stderr, flush=True)
