"""For the attributes of a descriptor that are simply those of its contents."""

from operator import attrgetter


def from_contents(path: str) -> property:
    """A read-only attribute, which is `descriptor.contents.<path>`."""
    return property(attrgetter(f"contents.{path}"), doc="")
