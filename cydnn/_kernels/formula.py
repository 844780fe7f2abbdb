"""`Formula`: a Python function of symbols, as a kernel for arrays of any layout."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from itertools import zip_longest
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, overload

import numpy as np

from cydnn._calls.operands import address, spec
from cydnn._kernels import packing, source, symbols
from cydnn._kernels.arrays import vector
from cydnn._kernels.evaluation import Evaluation
from cydnn._kernels.launcher import FormulaCall, FormulaPlan, KernelRunner, Program
from cydnn._kernels.parts import Part, Role
from cydnn._kernels.schedule import schedule
from cydnn._kernels.trace import Trace
from cydnn.runtime import devices
from cydnn.runtime.arguments import check_numbers
from cydnn.runtime.arrays import array_at
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error
from cydnn.runtime.layouts import Layout
from cydnn.typing import Anything, Array, DTypeLike, IntsLike, Out

_OPTIONS = {"out", "handle", "axis", "keepdims", "dtype"}
# Where all results have 16 bits, division and roots may be wrong in the last of their 24.
_ROUGH = ("prec_div", False), ("prec_sqrt", False)
_REFERENCE_MULTIPROCESSORS = 2
_NO_OPTIONS = None, False, None  # axis, keepdims and dtype


if TYPE_CHECKING:
    from cydnn._kernels.parts import Operand
    from cydnn._kernels.symbols import Symbol, Value
    from cydnn.descriptors.handle import Handle

    Setting: TypeAlias = str | tuple[object, ...] | None
    Argument: TypeAlias = Operand | np.generic | Setting


class Formula(FormulaCall, Generic[Anything]):
    """A function of arrays that runs as one kernel. Use it as a decorator:

        @ops.Formula
        def leaky(x, slope=0.1):
            return ops.where(x > 0, x, slope * x)

    The function is called once for each set of layouts, with symbols in place of arrays and numbers;
    None, bools, strings and tuples reach it as they are. It may use operators, and the elementwise
    functions, activations and reductions of `ops`, and returns one value or a tuple.

    A call broadcasts its arrays, and takes `out`, `dtype` and `handle`. Reductions run over its `axis`,
    by default all. A result that depends on the arrays only through reductions loses those axes, unless
    `keepdims`.

    Parameters
    ----------
    function
        The Python function. Its parameters must be plain ones, and none may be named `out`, `dtype`,
        `handle`, `axis` or `keepdims`.
    name
        The name that errors give. By default it is the function's.
    follows
        The position of the argument whose type the real results have. By default they have the widest
        type of the arrays, leaving out those that serve only as conditions.
    """

    _casts_first = False  # whether `dtype` converts the first argument, as well as the results

    def __init__(
        self, function: Callable[..., Anything], *, name: str = "", follows: int | None = None
    ) -> None:
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"a Formula takes a function in Python, not {function!r:.60}"
            ) from None
        self._function, self._follows = function, follows
        parameters = self._signature.parameters.values()
        if not isinstance(name, str):
            raise ArgumentTypeError(f"a Formula's name must be a string, not {name!r:.60}")
        if follows not in (None, *range(len(parameters))):
            raise ArgumentError(f"follows must be the index of a parameter, not {follows!r:.60}")
        if any(p.kind is not p.POSITIONAL_OR_KEYWORD or p.name in _OPTIONS for p in parameters):
            raise ArgumentError(
                f"a Formula's parameters must be plain ones, and none of {', '.join(sorted(_OPTIONS))}"
            )
        defaults = tuple(p.default for p in parameters if p.default is not p.empty)
        name = name or getattr(function, "__name__", "").strip("_<>") or "formula"
        super().__init__(name, tuple(self._signature.parameters), defaults)
        update_wrapper(self, function, updated=())
        self.__name__ = name

    if TYPE_CHECKING:
        # A call inside another formula; one with a single result; and one with several.
        @overload  # type: ignore[no-overload-impl]
        def __call__(self, *args: Value | Setting, **keywords: Value | str) -> Anything: ...  # type: ignore[overload-overlap]
        @overload
        def __call__(  # type: ignore[overload-overlap]
            self: Formula[Symbol],
            *args: Argument,
            out: Part[Out] | Out | None = None,
            handle: Handle | None = None,
            axis: IntsLike | None = None,
            keepdims: bool = False,
            dtype: DTypeLike | None = None,
            **keywords: Argument,
        ) -> Out: ...
        @overload
        def __call__(
            self,
            *args: Argument,
            out: Array | Part | tuple[Array | Part | None, ...] | None = None,
            handle: Handle | None = None,
            axis: IntsLike | None = None,
            keepdims: bool = False,
            dtype: DTypeLike | None = None,
            **keywords: Argument,
        ) -> tuple[Any, ...]: ...

    def __repr__(self) -> str:
        return f"<Formula {self._name}({', '.join(self._names)})>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a function is pickled, by its name; or if it has none, as the function that it wraps."""
        module = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", ""), *getattr(module, "__dict__", ()):
            with suppress(AttributeError):
                if attrgetter(name)(module) is self:
                    return name
        return partial(type(self), name=self._name, follows=self._follows), (self._function,)

    def _bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*args, **keywords)
        except TypeError as error:
            raise ArgumentTypeError(f"{self._name}({', '.join(self._names)}): {error}") from None
        bound.apply_defaults()
        return bound.args

    def _inline(self, args: tuple[Any, ...], outs: tuple[Any, ...], options: Any) -> Any:
        if outs or options not in (None, _NO_OPTIONS):
            raise ArgumentError(f"inside a formula, {self._name} takes no out, axis, keepdims or dtype")
        settings = type(None), str, bool, tuple
        return self._function(
            *(x if type(x) in (*settings, symbols.Symbol) else symbols.lift(x) for x in args)
        )

    def _plan(self, key: tuple[Any, ...], passed: tuple[Any, ...], device: int) -> FormulaPlan:
        seen = list(map(_as_traced, key[:-1], passed))
        options = key[-1] or _NO_OPTIONS
        arguments, outs = seen[: len(self._names)], seen[len(self._names) :]
        if not all(isinstance(out, Role) or out == (None,) for out in outs):
            raise ArgumentTypeError("out must be an array on the device, or a tuple of them")
        given = [out if isinstance(out, Role) else None for out in outs]
        try:
            trace = Trace(self._function, arguments, given, options, self._follows, self._casts_first)
        except ArgumentTypeError:
            raise
        except (TypeError, AttributeError) as error:
            hint = "; a formula uses operators and the functions of cydnn.ops"
            raise ArgumentTypeError(f"{error}{hint}") from error
        slots = trace.slots[: len(trace.inputs) + len(trace.outputs)]
        twins = [
            [n for n, slot in enumerate(slots[: len(trace.inputs)]) if _in_place(slot, out)]
            for out in slots[len(trace.inputs) :]
        ]
        results = [None if out else spec(x.layout) for x, out in zip_longest(trace.results, given)]
        reaches = [_reach(slot.role) for slot in slots]
        return FormulaPlan(results, trace.several, reaches, twins, partial(self._build, trace, device))

    def _build(self, trace: Trace, device: int, aligned: bool) -> Program:
        rounds, writes_all = len(source.rounds_of(trace)), not all(trace.per_row)
        multiprocessors = devices.properties(device).multiprocessors or _REFERENCE_MULTIPROCESSORS
        plan = schedule(trace, rounds + writes_all, aligned, multiprocessors)
        types = [role.layout.dtype for role in trace.results]
        rough = trace.real == np.float32 and all(t.itemsize == 2 and t.kind in "fV" for t in types)
        constants = {**plan.constants, "ROUGH": bool(rough)}
        kernel = source.Writer(trace, plan.spacings, bool(constants["HELD"]), bool(constants["ACROSS"]))
        grids = [plan.row_blocks * plan.splits]
        if constants["SPLIT"]:
            grids = grids * rounds + [grids[0] if writes_all else plan.row_blocks]
        return Program(
            packing.source("functions.cuh fold.cuh", trace.real, plan.wide_index, constants)
            + kernel.text,
            plan.geometry,
            grids,
            partial(Evaluation, trace, self._name),
            options=_ROUGH if rough else (),
            scratch=spec(Layout.packed("uint8", (plan.scratch_bytes,))) if plan.scratch_bytes else None,
            reporter=self._name if any(x.op == "within" for x in trace.symbols) else None,
        )

    def _runner(
        self, arguments: Sequence[Any], out: Layout, device: int, aligned: bool
    ) -> KernelRunner:
        """For a formula with no reduction, a runner of the layouts among `arguments`, and then `out`.

        The other arguments are floats and settings.
        """
        roles = [Role(x) if type(x) is Layout else x for x in arguments]
        return self._runner_of(roles, [out], None, device, aligned, out.dtype)

    def _runner_of(
        self,
        arguments: Sequence[Any],
        outs: Sequence[Layout],
        axis: IntsLike | None,
        device: int,
        aligned: bool,
        dtype: DTypeLike | None = None,
    ) -> KernelRunner:
        """A runner of the `Role`s among `arguments`, and then `outs`, which keep the reduced axes."""
        traced = [x if type(x) is Role else float if type(x) is float else (x,) for x in arguments]
        trace = Trace(self._function, traced, list(map(Role, outs)), (axis, True, dtype), None)
        program = self._build(trace, device, aligned)
        numbers = [x for x in arguments if type(x) is float]
        scratch_bytes = 0 if program.scratch is None else program.scratch.layout.nbytes
        return KernelRunner(program, device, len(trace.slots), numbers, scratch_bytes)

    def _separated(self, args: tuple[Any, ...], outs: tuple[Any, ...], handle: Any) -> tuple[Any, ...]:
        """The arguments, with copies of those that an output would overwrite too soon."""
        written = [out for out in outs if out is not None]
        if any(share_memory(a, b) for n, a in enumerate(written) for b in written[:n]):
            raise ArgumentError("two of the outputs share memory")

        def separated(arg: Any) -> Any:
            array = arg.array if type(arg) is Part else arg
            if array is None or type(array) in (int, float, str, bool, tuple):
                return arg
            if not any(share_memory(arg, out) for out in written):
                return arg
            layout = Part.of(array, "").layout
            low, high = layout.reach  # the copy has the same strides, so that parts still fit it
            block = vector(handle, layout.dtype, high - low)
            start = block.ptr - low * layout.dtype.itemsize
            copy = array_at(start, layout, handle.stream._ordinal, block)
            once = tuple(slice(None if step else 1) for step in layout.strides)  # of a broadcast axis
            COPY(Part.of(array, "")[once], out=copy[once], handle=handle)
            return Part(copy, arg.key, arg.offset) if type(arg) is Part else copy

        return tuple(map(separated, args))


COPY: Formula[Symbol] = Formula(lambda x: x, name="copy")
follows_first = partial(Formula, follows=0)  # a decorator: results have the first argument's type


def casts_first(formula: Formula[Symbol]) -> Formula[Symbol]:
    """Have `dtype` convert the input before anything is computed, as PyTorch's reductions do."""
    formula._casts_first = True
    return formula


def _as_traced(mark: Any, argument: Any) -> Any:
    """What `Trace` takes for an argument that has this mark in a plan's key."""
    if isinstance(mark, (Role, type)):
        return mark
    return (argument,) if isinstance(mark, tuple) else Role(mark.layout)


def _reach(role: Role) -> tuple[int, int]:
    low, high = (0, 0) if role.position else role.reach or role.layout.reach
    return low * role.layout.dtype.itemsize, high * role.layout.dtype.itemsize


def _in_place(read: Any, written: Any) -> bool:
    """Whether each element of an input is read by just the thread that then writes it."""
    alike = read.strides == written.strides and read.varies and written.varies
    same_size = read.role.layout.dtype.itemsize == written.role.layout.dtype.itemsize
    return alike and same_size and not (read.role.reach or written.role.reach)


def _memory(array: Any) -> np.ndarray[Any, Any]:
    """A NumPy array over what a formula may touch. It is never read."""
    part = Part.of(array, "")
    start, (low, high) = address(part.array) + part.offset, _reach(part.key)
    if part.key.reach:
        return Layout.packed("uint8", (high - low,)).at(start + low)
    return part.layout.at(start)


def share_memory(a: Any, b: Any) -> bool:
    """Whether two operands may have an element in common. Interleaved ones have none."""
    try:
        return bool(np.shares_memory(_memory(a), _memory(b), max_work=10_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def not_negative(*names: str) -> Callable[[Formula[Symbol]], Formula[Symbol]]:
    """A decorator that has a formula refuse negative numbers for these parameters."""

    def decorate(formula: Formula) -> Formula:
        places = {name: formula._names.index(name) for name in names}
        earlier = formula._check or (lambda args: None)

        def check(args: tuple[Any, ...]) -> None:
            earlier(args)
            try:
                check_numbers(0, **{name: args[at] for name, at in places.items()})
            except Error as error:
                raise error._within(formula._name) from None

        formula._check = check
        return formula

    return decorate
