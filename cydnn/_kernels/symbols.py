"""`Symbol`: a value in a formula. Calling its function on symbols records what it computes."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cydnn.runtime.errors import ArgumentTypeError, RangeError

KINDS = BOOL, WHOLE, REAL = "bool", "Whole", "Real"  # in the order that they promote; also the C types
_state = threading.local()


class Primitive(NamedTuple):
    """A function of the kernels. `cydnn.reference.formulas` has the same in NumPy.

    Each kind that it `takes` or `gives` is fixed, or None for the common kind of those arguments.
    """

    code: str
    takes: tuple[str | None, ...]
    gives: str | None


_C_NAMES = {"exp": "exponential", "round": "rint"}
_OF_A_REAL = (
    "exp expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc normal_cdf ceil floor trunc round"
)
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_ARITHMETIC = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "floor_divide": "floored_quotient({}, {})",
    "remainder": "floored_rest({}, {})",
    "fmod": "truncated_rest({}, {})",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
}
PRIMITIVES = {
    **{n: Primitive(f"{_C_NAMES.get(n, n)}({{}})", (REAL,), REAL) for n in _OF_A_REAL.split()},
    **{n: Primitive(f"{n}({{}}, {{}})", (REAL, REAL), REAL) for n in ("pow", "atan2", "copysign")},
    **{n: Primitive(f"{n}({{}})", (REAL,), BOOL) for n in ("isnan", "isinf", "isfinite")},
    **{n: Primitive(f"{{}} {sign} {{}}", (None, None), BOOL) for n, sign in _COMPARISONS.items()},
    **{n: Primitive(code, (None, None), None) for n, code in _ARITHMETIC.items()},
    "divide": Primitive("{} / {}", (REAL, REAL), REAL),
    "negative": Primitive("-{}", (None,), None),
    "abs": Primitive("absolute({})", (None,), None),
    "sign": Primitive("sign_of({})", (None,), None),
    "logical_and": Primitive("{} & {}", (BOOL, BOOL), BOOL),
    "logical_or": Primitive("{} | {}", (BOOL, BOOL), BOOL),
    "logical_xor": Primitive("{} != {}", (BOOL, BOOL), BOOL),
    "logical_not": Primitive("!{}", (BOOL,), BOOL),
    "where": Primitive("{} ? {} : {}", (BOOL, None, None), None),
    **{f"as_{kind.lower()}": Primitive("{}", (kind,), kind) for kind in KINDS},
    "within": Primitive("within(a, {}, {}, {}, {})", (WHOLE, WHOLE, WHOLE, BOOL), BOOL),
    "philox": Primitive("philox({}, {}, {}, {})", (WHOLE, WHOLE, WHOLE, BOOL), WHOLE),
    "fraction": Primitive("fraction_of({})", (WHOLE,), REAL),
}


def kind_of(dtype: np.dtype[Any]) -> str:
    """What a formula makes of an element type."""
    if dtype.name.startswith(("float8", "complex", "uint64")):
        raise ArgumentTypeError(f"formulas do not compute with {dtype}")
    return BOOL if dtype.kind == "b" else WHOLE if dtype.kind in "iu" else REAL


def _operator(name: str, swapped: bool = False) -> Callable[..., Symbol]:
    return (lambda a, b: apply(name, b, a)) if swapped else (lambda *operands: apply(name, *operands))


class Symbol:
    """An operand, a number, a reduction, or a primitive of other symbols. `detail` tells which."""

    __slots__ = "args", "detail", "kind", "op"
    __array_ufunc__ = None  # NumPy's scalars then leave the operators to us

    def __init__(self, op: str, kind: str, args: Iterable[Symbol] = (), detail: Any = None) -> None:
        self.op, self.kind, self.args, self.detail = op, kind, tuple(args), detail

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentTypeError("a formula takes the functions of cydnn.ops, and not NumPy's")

    def __bool__(self) -> bool:
        raise ArgumentTypeError(
            "a formula's values are not known while it is compiled; use ops.where, &, | and ~"
        )

    def __float__(self) -> float:
        raise ArgumentTypeError("a formula takes the functions of cydnn.ops, and not those of math")

    def __pow__(self, exponent: Value) -> Symbol:
        if isinstance(exponent, int) and exponent in (2, 3):
            return self * self if exponent == 2 else self * self * self
        return apply("pow", self, exponent)

    def __pos__(self) -> Symbol:
        return self

    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __rpow__ = _operator("pow", True)
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __xor__ = __rxor__ = _operator("logical_xor")


Value: TypeAlias = Symbol | float


def lift(value: object) -> Symbol:
    """A symbol, or a number as a constant."""
    if isinstance(value, Symbol):
        if value.op == "table":
            raise ArgumentTypeError("a table is read with shifted")
        return value
    if isinstance(value, (bool, np.bool_)):
        return Symbol("constant", BOOL, detail=bool(value))
    if isinstance(value, numbers.Integral):
        if not -(1 << 63) < int(value) < 1 << 63:
            raise RangeError(f"{value} does not fit 64 bits")
        return Symbol("constant", WHOLE, detail=int(value))
    if isinstance(value, numbers.Real):
        return Symbol("constant", REAL, detail=float(value))
    hint = "; pass it as an argument" if hasattr(value, "shape") else ""
    raise ArgumentTypeError(f"expected an array or a number, not {value!r:.60}{hint}")


def cast(value: Value, kind: str) -> Symbol:
    """The value as a bool, an int (rounded toward 0) or a real."""
    symbol = lift(value)
    return symbol if symbol.kind == kind else Symbol(f"as_{kind.lower()}", kind, [symbol])


def converted(value: Value, dtype: np.dtype[Any]) -> Symbol:
    """The value as an array of this type would hold it: rounded, or wrapped."""
    kind = kind_of(dtype)
    return Symbol("converted", kind, [cast(value, kind)], dtype.name)


def apply(name: str, *operands: Value) -> Symbol:
    """A primitive. Arithmetic on bools counts them as ints."""
    _, takes, gives = PRIMITIVES[name]
    symbols = list(map(lift, operands))
    free = [symbol.kind for symbol, kind in zip(symbols, takes, strict=True) if kind is None]
    common = max([*free, BOOL if name == "where" else WHOLE], key=KINDS.index)
    args = (cast(symbol, kind or common) for symbol, kind in zip(symbols, takes, strict=True))
    return Symbol(name, gives or common, args)


def reduced(name: str, value: Value) -> Symbol:
    """The "sum", "prod", "min" or "max" over the axes of the call."""
    symbol = cast(value, max(lift(value).kind, WHOLE, key=KINDS.index))
    return Symbol("reduce", symbol.kind, [symbol], name)


def count() -> Symbol:
    """The number of elements that a reduction covers."""
    return Symbol("count", WHOLE)


def place() -> Symbol:
    """An element's row-major number among those that a reduction covers."""
    return Symbol("place", WHOLE)


def within(index: Value, low: Value, high: Value, counts: Value = True) -> Symbol:
    """Whether an index that `counts` is from `low` up to `high`. If it is not, that is reported."""
    return apply("within", index, low, high, counts)


def shifted(table: Symbol, offset: Value, valid: Value) -> Symbol:
    """The element `offset` further on in a table's memory; or where that is not `valid`, 0."""
    return Symbol("shifted", table.kind, [cast(offset, WHOLE), cast(valid, BOOL)], table.detail)


def scattered(value: Value, offset: Value, valid: Value, adds: bool) -> Symbol:
    """An output that is a table, and is written or added to `offset` further on, where `valid`."""
    symbol = lift(value)
    return Symbol("scatter", symbol.kind, [symbol, cast(offset, WHOLE), cast(valid, BOOL)], adds)


def wide(value: Value) -> Symbol:
    """An output that is stored in the type that it was computed in."""
    return Symbol("wide", lift(value).kind, [lift(value)])


def in_order(roots: Iterable[Symbol], stop_at: str = "") -> list[Symbol]:
    """All that the roots need, each after its arguments, but not the arguments of the op `stop_at`."""
    done: dict[Symbol, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        args = () if waiting[-1].op == stop_at else waiting[-1].args
        if missing := [arg for arg in args if arg not in done]:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


def is_tracing() -> bool:
    """Whether this thread is inside a formula's function."""
    return getattr(_state, "depth", 0) > 0


@contextmanager
def tracing() -> Iterator[None]:
    _state.depth = getattr(_state, "depth", 0) + 1
    try:
        yield
    finally:
        _state.depth -= 1
