"""What the tables declare. docs/tables.md gives their grammar."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

# For each C number: its spelling in C, its range if it is an int, and its `struct` format.
NUMBERS: dict[str, tuple[str, str, str]] = {
    "int": ("int", "INT_MIN, INT_MAX", "i"),
    "int32_t": ("int32_t", "INT_MIN, INT_MAX", "i"),
    "int64_t": ("int64_t", "LLONG_MIN, LLONG_MAX", "q"),
    "unsigned": ("unsigned", "0, UINT_MAX", "I"),
    "uint32_t": ("uint32_t", "0, UINT_MAX", "I"),
    "longlong": ("long long", "LLONG_MIN, LLONG_MAX", "q"),
    "size_t": ("size_t", "0, ULLONG_MAX", "Q"),
    "uint64_t": ("uint64_t", "0, ULLONG_MAX", "Q"),
    "ulonglong": ("unsigned long long", "0, ULLONG_MAX", "Q"),
    "float": ("float", "", "f"),
    "double": ("double", "", "d"),
    "char": ("char", "-128, 127", "b"),
    "pointer": ("void*", "0, ULLONG_MAX", "Q"),
}
# Each library's status type. The `PUBLIC` ones are compiled into `cydnn.capi` as they stand. The others
# are called through ctypes, by code that checks their arrays.
LIBRARIES = {
    "cudnn": "cudnnStatus_t",
    "cublas": "cublasStatus_t",
    "cusparse": "cusparseStatus_t",
    "cusolver": "cusolverStatus_t",
    "nccl": "ncclResult_t",
    "curand": "curandStatus_t",
    "cudart": "cudaError_t",
}
PUBLIC = "cudnn", "cublas"


@dataclass
class Type:
    """A C type: a number, or an enum, struct or opaque pointer that a table declares."""

    sort: str
    name: str
    c_name: str
    members: dict[str, int] = field(default_factory=dict)
    fields: dict[str, tuple[Type, int | None]] = field(default_factory=dict)
    buffers: dict[str, ast.expr] = field(default_factory=dict)  # the fields that point to the device
    usable: tuple[int, ...] = ()  # of an enum, the only values that calls take
    base: str = "CEnum"  # of an enum, the class that it derives from
    library: str = ""
    family: str = ""
    cls: str = ""
    private_cls: str = ""
    contents: str | None = None
    born_set: bool = False

    @property
    def format(self) -> str:
        """The `struct` format of a number or an enum."""
        return NUMBERS[self.name][2] if self.sort == "number" else "i"

    @property
    def class_path(self) -> str:
        """Of an opaque type, its class with the module in front."""
        if self.cls:
            return f"cydnn.{self.cls}"
        return f"cydnn._calls.families.{self.family}.{self.private_cls}"

    @property
    def python(self) -> str:
        """The annotation for a value that comes back."""
        if self.sort == "number":
            return "float" if self.format in "fd" else "int"
        return self.class_path if self.sort == "opaque" else self.c_name


@dataclass
class Parameter:
    """One parameter of a C function."""

    name: str
    role: str
    type: Type | None = None
    optional: bool = False
    mode: str = ""
    bound: ast.expr | None = None  # the descriptor, count or expression that gives its extent
    length: str | None = None
    follows: str | None = None
    holder: str | None = None
    align: int = 1
    apart: tuple[str, ...] = ()
    c_type: str = ""
    position: int = -1  # among the function's slots
    fields: list[Parameter] = field(default_factory=list)  # of a struct that is passed by pointer
    label: str = ""  # its name in errors
    count: str | None = None  # of a batch of buffers, the parameter that counts them

    def __post_init__(self) -> None:
        self.label = self.label or self.name

    @property
    def is_input(self) -> bool:
        return self.role not in ("result", "count", "new", "kept")


@dataclass
class Function:
    """One C function."""

    name: str
    family: str
    doc: str
    parameters: list[Parameter]
    returns: str = "status"
    since: int = 90000
    part: str | None = None
    manual: bool = False
    methods: tuple[str, ...] = ()
    hooks: dict[str, list[ast.expr]] = field(default_factory=dict)
    library: str = "cudnn"
    suffix: str = ""  # the end of its symbol, which C programs leave out
    entry: str = ""  # the name of its table entry, if that has several variants

    def __getitem__(self, name: str) -> Parameter:
        for parameter in self.parameters + self.slots:
            if parameter.name == name:
                return parameter
        raise ValueError(f"{self.name} has no parameter {name}")

    @property
    def inputs(self) -> list[Parameter]:
        return [p for p in self.parameters if p.is_input]

    @property
    def slots(self) -> list[Parameter]:
        """What a `Call` converts: the inputs, with each struct's fields in its place."""
        return [slot for p in self.inputs for slot in p.fields or [p]]

    @property
    def outputs(self) -> list[Parameter]:
        return [p for p in self.parameters if p.role in ("result", "new", "kept")]

    @property
    def answers(self) -> list[Parameter]:
        """What cuBLAS writes on the host or on the device, by its pointer mode."""
        return [p for p in self.parameters if p.role == "moded" and p.mode != "Factor"]

    @property
    def result_type(self) -> str | None:
        """The name of the named tuple that holds several outputs."""
        return f"{self.name}Result" if len(self.outputs + self.answers) > 1 else None

    def may_leave_out(self, parameter: Parameter) -> bool:
        """Whether an input is None by default: an answer that only answers follow."""
        return all(p.mode == "Answer" for p in self.inputs[self.inputs.index(parameter) :])

    def named(self, node: ast.expr | None) -> Parameter | None:
        """The parameter that an expression is the bare name of."""
        return self[node.id] if isinstance(node, ast.Name) else None


@dataclass
class Api:
    """What all the tables declare."""

    types: dict[str, Type] = field(default_factory=dict)
    constants: dict[str, int | float] = field(default_factory=dict)
    functions: list[Function] = field(default_factory=list)

    def only(self, *libraries: str) -> Api:
        """These libraries' part. Only cuDNN has constants."""
        return Api(
            {name: t for name, t in self.types.items() if t.library in ("", *libraries)},
            self.constants if "cudnn" in libraries else {},
            [function for function in self.functions if function.library in libraries],
        )

    def of_sort(self, sort: str) -> list[Type]:
        return [declared for declared in self.types.values() if declared.sort == sort]

    def acting_on(self, opaque: Type, role: str, mode: str = "") -> str | None:
        """The name of the first function that makes an opaque type, or that destroys it."""
        for function in self.functions:
            for p in function.parameters:
                if p.type and (p.type.name, p.role, p.mode) == (opaque.name, role, mode):
                    return function.name
        return None

    def members(self) -> dict[str, Type]:
        """The enum of each member."""
        return {name: enum for enum in self.of_sort("enum") for name in enum.members}

    def families(self) -> dict[str, list[Function]]:
        families: dict[str, list[Function]] = {}
        for function in self.functions:
            families.setdefault(function.family, []).append(function)
        return families
