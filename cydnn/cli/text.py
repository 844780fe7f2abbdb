"""Users' text, made safe to print."""

from __future__ import annotations


def printable(text: object) -> str:
    """One line in which control characters, escape sequences among them, show as their codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def counted(count: int, noun: str) -> str:
    """As in "1 call" and "1,200 calls"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
