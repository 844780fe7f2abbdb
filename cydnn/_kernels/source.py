"""Writes a formula's kernel, from the pieces in fold.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from cydnn._kernels.packing import C_TYPES
from cydnn._kernels.symbols import PRIMITIVES, REAL, Symbol, in_order
from cydnn._kernels.trace import Trace


def rounds_of(trace: Trace) -> list[list[Symbol]]:
    """The reductions that each pass over the elements computes: all whose arguments are then known."""
    depth: dict[Symbol, int] = {}
    for symbol in trace.symbols:
        depth[symbol] = max((depth[arg] for arg in symbol.args), default=0) + (symbol.op == "reduce")
    deepest = max(depth.values())
    return [[x for x in trace.reductions if depth[x] == n] for n in range(1, deepest + 1)]


def _literal(symbol: Symbol) -> str:
    value = symbol.detail
    if symbol.kind != REAL:
        return f"{int(value)}LL"
    if math.isfinite(value):
        return repr(value)
    return "__uint_as_float(0x7FC00000)" if math.isnan(value) else "-" * (value < 0) + "infinity()"


class Writer:
    """`text` is the kernel. Array n is `xn` when read and `yn` when written; symbol n is `sn`."""

    def __init__(self, trace: Trace, spacings: Sequence[str], held: bool, across: bool) -> None:
        self.trace, self.spacings, self.held, self.across = trace, spacings, held, across
        self.names = {symbol: f"s{number}" for number, symbol in enumerate(trace.symbols)}
        self.types = [C_TYPES[slot.role.layout.dtype.name] for slot in trace.slots]
        self.loaded: set[int] = set()
        self.varying: set[Symbol] = set()
        for x in trace.symbols:
            reads = x.op in ("operand", "shifted") and trace.slots[x.detail].varies
            if reads or x.op in ("place", "scatter") or (x.op != "reduce" and self.varying & {*x.args}):
                self.varying.add(x)
        self.text = "\n".join(self._kernel())

    def _kernel(self) -> Iterator[str]:
        trace = self.trace
        yield 'extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)'
        yield "run(const Arguments a, const Geometry g) {"
        yield "const Share share(g);"
        for n in self._arrays(trace.symbols):
            if trace.slots[n].varies:
                yield f"Pack<{self.types[n]}> x{n}[BATCH];"
            else:
                yield f"Pack<{self.types[n]}> x{n} = {{}};"
                yield f"if (share.has_row) x{n} = {self._load(n, 'share.start')};"
        for stage, reductions in enumerate(rounds_of(trace)):
            yield from self._round(stage, reductions)
        outputs = list(enumerate(trace.outputs, len(trace.inputs)))
        if whole := [(n, x) for n, x in outputs if trace.slots[n].varies]:
            yield from self._pass([x for _, x in whole], self._stores(whole, "at", "V"))
        if small := [(n, x) for n, x in outputs if not trace.slots[n].varies]:
            yield "if (share.writes_row()) {"
            yield from self._stores(small, "share.start", "ROW_VALUES")
            yield "}"
        yield "}\n"

    def _round(self, stage: int, reductions: list[Symbol]) -> Iterator[str]:
        names = [f"{self.names[x]}_total" for x in reductions]
        for name, x in zip(names, reductions, strict=True):
            number = next(n for n, other in enumerate(self.trace.reductions) if other is x)
            yield f"Total<{x.detail.title()}, {x.kind}, {number}> {name};"
        terms = [x.args[0] for x in reductions]
        adds = [f"{name}.add(v, {self.names[x]});" for name, x in zip(names, terms, strict=True)]
        yield f"if (!SPLIT || a.stage == {stage}) {{"
        yield from self._pass(terms, ["EACH_ELEMENT {", *self._values(terms, "at"), *adds, "}"])
        yield "} else {"
        yield from (f"{name}.collect(a, g, share);" for name in names)
        yield "}"
        yield from (f"{name}.join_lanes();" for name in names)
        yield f"if (SPLIT && a.stage == {stage}) {{"
        yield from (f"{name}.leave(a, g, share);" for name in names)
        yield "return;\n}"

    def _pass(self, roots: list[Symbol], body: Iterator[str] | list[str]) -> Iterator[str]:
        """A loop over the thread's elements that loads what the roots need."""
        needed = [n for n in self._arrays(in_order(roots, "reduce")) if self.trace.slots[n].varies]
        missing = [n for n in needed if not (self.held and n in self.loaded)]
        self.loaded.update(needed)
        # What is the same all along a row is computed once: the compiler does not see that it may.
        steady = [x for x in in_order(roots, "reduce") if x not in self.varying]
        yield "{"
        yield from (f"{x.kind} {self.names[x]}_of_row[ROW_VALUES];" for x in steady)
        yield "if (share.has_row) EACH_ROW_VALUE {"
        yield from self._values(steady, "share.start")
        yield from (f"{self.names[x]}_of_row[v] = {self.names[x]};" for x in steady)
        yield "}\nEACH_BATCH {\nEACH_VECTOR {"
        yield from (f"x{n}[t] = {self._load(n, 'at')};" for n in missing)
        yield "}\nEACH_VECTOR {"
        yield from body
        yield "}\n}\n}"

    def _arrays(self, symbols: list[Symbol]) -> list[int]:
        read = {x.detail for x in symbols if x.op == "operand"}
        return [n for n in sorted(read) if not self.trace.slots[n].role.position]

    def _load(self, n: int, at: str) -> str:
        return f"load<{self.types[n]}, {self.spacings[n]}>(a.arrays[{n}], {at}.of[{n}], g.steps[{n}])"

    def _stores(self, outputs: list[tuple[int, Symbol]], at: str, length: str) -> Iterator[str]:
        packed = [n for n, x in outputs if x.op != "scatter"]
        yield from (f"Pack<{self.types[n]}, {length}> y{n};" for n in packed)
        yield f"UNROLLED for (int v = 0; v < {length}; ++v) {{"
        yield from self._values([x for _, x in outputs], at)
        for n, x in outputs:
            if x.op != "scatter":
                yield f"narrow(y{n}.of[v], {self.names[x]});"
                continue
            value, offset, valid = (self.names[arg] for arg in x.args)
            place = f"static_cast<{self.types[n]}*>(a.arrays[{n}]) + {_offset(n, at)} + {offset}"
            write = (
                f"add_to({place}, static_cast<{self.types[n]}>({value}))"
                if x.detail
                else f"narrow(*({place}), {value})"
            )
            yield f"if ({valid}) {write};"
        yield "}"
        for n in packed:
            spacing = self.spacings[n] if length == "V" or self.across else "DENSE"
            yield f"store<{spacing}>(a.arrays[{n}], {at}.of[{n}], g.steps[{n}], y{n});"

    def _values(self, roots: list[Symbol], at: str) -> Iterator[str]:
        for x in in_order(roots, "reduce"):
            name, is_known = self.names[x], at == "at" and x not in self.varying
            if x.op != "scatter":
                value = f"{name}_of_row[ACROSS ? v : 0]" if is_known else self._value(x, at)
                yield f"const {x.kind} {name} = {value};"

    def _value(self, x: Symbol, at: str) -> str:
        args, n, slots = [self.names[arg] for arg in x.args], x.detail, self.trace.slots
        match x.op:
            case "operand" if slots[n].role.position:
                return _offset(n, at)
            case "operand":
                return f"x{n}[t][v]" if slots[n].varies else f"x{n}[v]"
            case "place":
                return _offset(len(slots) - 1, at)
            case "shifted":
                return f"shifted<{self.types[n]}>(a.arrays[{n}], {_offset(n, at)}, {', '.join(args)})"
            case "number":
                return f"a.numbers[{n}].{x.kind.lower()}"
            case "constant":
                return _literal(x)
            case "count":
                return "g.count"
            case "reduce":
                return f"{self.names[x]}_total[v]"
            case "exp" if x.args[0].op == "subtract" and x.args[0].args[1].detail == "max":
                return f"exp_of_gap({args[0]})"
            case "converted":
                return f"converted<{C_TYPES[n]}>({args[0]})"
            case "wide":
                return args[0]
        return PRIMITIVES[x.op].code.format(*args)


def _offset(n: int, at: str) -> str:
    return f"({at}.of[{n}] + v * Offset(g.steps[{n}]))"
