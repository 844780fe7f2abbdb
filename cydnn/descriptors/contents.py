"""For the attributes of a descriptor that are simply those of its contents."""

from operator import attrgetter


def from_contents(path: str) -> property:
    """A read-only attribute, which is `descriptor.contents.<path>`.

    Its type goes in a `# type:` comment, from which the stub is written. An annotation there makes
    Cython warn, since in a cdef class it would declare a field of each instance.
    """
    return property(attrgetter(f"contents.{path}"), doc="")
