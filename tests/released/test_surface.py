"""A program written against the committed listing still works."""

import ast

import pytest
from released import surface

LISTED = sorted(path.stem for path in surface.LISTINGS.glob("*.txt"))


def parsed(parameters):
    """The positional names, the default or None of each name, and whether there are * and **."""
    a = ast.parse(f"def f{parameters}: ...").body[0].args
    positional = [x.arg for x in a.posonlyargs + a.args]
    defaults = [None] * (len(positional) - len(a.defaults)) + a.defaults + a.kw_defaults
    names = positional + [x.arg for x in a.kwonlyargs]
    texts = {name: value and ast.unparse(value) for name, value in zip(names, defaults, strict=True)}
    return positional, texts, (bool(a.vararg), bool(a.kwarg))


def breaks(old, new):
    """Whether a call that the old parameters took may fail with the new ones, or mean another thing."""
    if not old or not new:
        return bool(old)
    (order, defaults, open_ends), (new_order, new_defaults, new_ends) = parsed(old), parsed(new)
    return (
        new_order[: len(order)] != order
        or any(name not in new_defaults for name in defaults)
        or any(value not in (None, new_defaults[name]) for name, value in defaults.items())
        or any(value is None for name, value in new_defaults.items() if name not in defaults)
        or any(had > has for had, has in zip(open_ends, new_ends, strict=True))
    )


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("(a, b=1, *, c=2, **more)", False),
        ("(a=0, b=1, c=2, d=3, **more)", False),
        ("(b, a=1, *, c=2, **more)", True),
        ("(a, *, b=1, c=2, **more)", True),
        ("(a, b, *, c=2, **more)", True),
        ("(a, b=1, *, c=3, **more)", True),
        ("(a, b=1, **more)", True),
        ("(a, b=1, *, c=2, d, **more)", True),
        ("(a, b=1, *, c=2)", True),
        ("", True),
    ],
)
def test_a_break_is_told_from_an_addition(new, is_break):
    assert breaks("(a, b=1, *, c=2, **more)", new) == is_break


@pytest.mark.parametrize("module", LISTED)
def test_no_listed_name_is_gone_or_changed(module):
    now = {entry.name: entry.parameters for entry in surface.entries(module)}
    old = surface.listed(module)
    assert [name for name in old if name not in now or breaks(old[name], now[name])] == []


@pytest.mark.parametrize("module", [*surface.MODULES, "command"])
def test_every_public_name_is_listed(module):
    names = {entry.name for entry in surface.entries(module)}
    assert names - surface.listed(module).keys() == set(), surface.__doc__
