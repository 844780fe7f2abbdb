"""The names of the ways to run a problem. They hold across processes, for one GPU model and cuDNN.

Each knows its stored record, its Python source, its brief name for a table, whether it is a kept plan,
whose host time is too small to count in a ranking, and whether it is ours: a rewrite or a kernel that
NVIDIA's libraries do not offer.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from cydnn._backend.engines import Engine
from cydnn._calls.generated import types as t
from cydnn._calls.options import MATH_TYPE
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError

Record = dict[str, Any]

_KNOB_NAMES = {
    int(knob): knob.name.removeprefix("CUDNN_KNOB_TYPE_").lower()
    for knob in t.cudnnBackendKnobType_t
    if knob != t.CUDNN_KNOB_TYPE_COUNTS  # a later cuDNN gives that number to a new knob
}


class Algorithm(NamedTuple):
    """A legacy algorithm with its math type. One means little without the other.

    Parameters
    ----------
    algo
        The algorithm's constant, such as `CUDNN_CONVOLUTION_FWD_ALGO_GEMM`.
    math_type
        The math type that it runs with, as the C constant.
    """

    algo: IntEnum
    math_type: t.cudnnMathType_t

    @property
    def name(self) -> str:
        """The algorithm's own part of its C name."""
        name = repr(self.algo).rpartition("ALGO_")[2]
        return f"ALGO_{name}" if name.isdigit() else name

    def __str__(self) -> str:
        return f"{self.name} ({MATH_TYPE.word(self.math_type)})"

    def _brief(self) -> str:
        return self.name.replace("IMPLICIT_PRECOMP", "PRECOMP")

    def _record(self) -> Record:
        return {"algo": self.algo.name, "math_type": MATH_TYPE.word(self.math_type)}

    def _python(self) -> str:
        return f"cydnn.Algorithm(cydnn.capi.{self.algo.name}, cydnn.capi.{self.math_type.name})"

    def _is_kept_plan(self) -> bool:
        return False

    def _is_ours(self) -> bool:
        return False


class OwnKernel(NamedTuple):
    """One of cydnn's kernels, as a way to run a problem.

    Parameters
    ----------
    kernel
        Its name, as a search's table gives it without the word "kernel".
    knobs
        Its settings, as pairs of a name and an int.
    """

    kernel: str
    knobs: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        return " ".join([f"{self.kernel} kernel", *(f"{name}={value}" for name, value in self.knobs)])

    def _brief(self) -> str:
        return f"{self.kernel}:{','.join(str(value) for _, value in self.knobs)}".rstrip(":")

    def _record(self) -> Record:
        return {"kernel": self.kernel, "knobs": [list(knob) for knob in self.knobs]}

    def _python(self) -> str:
        return f"cydnn.{self!r}"

    def _is_kept_plan(self) -> bool:
        return True

    def _is_ours(self) -> bool:
        return True


class Cublas(NamedTuple):
    """One product by cuBLAS, for a convolution whose window is one pixel.

    Parameters
    ----------
    math_type
        The math type that it runs with, as the C constant.
    """

    math_type: t.cudnnMathType_t

    def __str__(self) -> str:
        return "cuBLAS (fma)" if self.math_type == t.CUDNN_FMA_MATH else "cuBLAS"

    def _brief(self) -> str:
        return "cuBLAS"

    def _record(self) -> Record:
        return {"cublas": MATH_TYPE.word(self.math_type)}

    def _python(self) -> str:
        return f"cydnn.Cublas(cydnn.capi.{self.math_type.name})"

    def _is_kept_plan(self) -> bool:
        return True

    def _is_ours(self) -> bool:
        return True


class CublasLt(NamedTuple):
    """An algorithm of cuBLASLt, as a way to run a product.

    Parameters
    ----------
    number
        The algorithm's id in cuBLASLt.
    knobs
        The parts of its configuration that are not 0, as pairs of a name and an int.
    math_type
        The math type that it runs with, as the C constant.
    """

    number: int
    knobs: tuple[tuple[str, int], ...]
    math_type: t.cudnnMathType_t

    def __str__(self) -> str:
        words = [f"cuBLASLt {self.number}", *(f"{name}={value}" for name, value in self.knobs)]
        return " ".join(words) + (" (fma)" if self.math_type == t.CUDNN_FMA_MATH else "")

    def _brief(self) -> str:
        return f"Lt{self.number}:{','.join(str(value) for _, value in self.knobs)}".rstrip(":")

    def _record(self) -> Record:
        knobs = [list(knob) for knob in self.knobs]
        return {"cublas_lt": self.number, "knobs": knobs, "math_type": MATH_TYPE.word(self.math_type)}

    def _python(self) -> str:
        return f"cydnn.CublasLt({self.number}, {self.knobs!r}, cydnn.capi.{self.math_type.name})"

    def _is_kept_plan(self) -> bool:
        return True

    def _is_ours(self) -> bool:
        return False


class Repacked(NamedTuple):
    """A choice that runs on packed copies, for strides that nothing in cuDNN takes.

    Parameters
    ----------
    format
        The format of the copies, "NCHW" or "NHWC".
    choice
        The way that runs on them.
    """

    format: str
    choice: Choice

    def __str__(self) -> str:
        return f"{self.choice} on {self.format} copies"

    def _brief(self) -> str:
        return f"{self.choice._brief()} on {self.format} copies"

    def _record(self) -> Record:
        return {"repacked": self.format, **self.choice._record()}

    def _python(self) -> str:
        return f"cydnn.Repacked({self.format!r}, {self.choice._python()})"

    def _is_kept_plan(self) -> bool:
        return False

    def _is_ours(self) -> bool:
        return self.choice._is_ours()


class Unfused(NamedTuple):
    """The choice of a convolution or a product, with separate kernels for what follows it.

    Parameters
    ----------
    choice
        The way that runs the convolution or the product alone.
    """

    choice: Choice

    def __str__(self) -> str:
        return f"{self.choice} unfused"

    def _brief(self) -> str:
        return f"{self.choice._brief()} unfused"

    def _record(self) -> Record:
        return {"unfused": True, **self.choice._record()}

    def _python(self) -> str:
        return f"cydnn.Unfused({self.choice._python()})"

    def _is_kept_plan(self) -> bool:
        return False

    def _is_ours(self) -> bool:
        return self.choice._is_ours()


class Rewritten(NamedTuple):
    """A choice that runs an equal problem in the place of the one that was given.

    Parameters
    ----------
    rewrite
        The name of the rewrite that gives that problem, as in a search's table.
    choice
        The way that runs it.
    """

    rewrite: str
    choice: Choice

    def __str__(self) -> str:
        return f"{self.choice} after {self.rewrite}"

    def _brief(self) -> str:
        return f"{self.choice._brief()} after {self.rewrite}"

    def _record(self) -> Record:
        return {"rewrite": self.rewrite, "choice": self.choice._record()}

    def _python(self) -> str:
        return f"cydnn.Rewritten({self.rewrite!r}, {self.choice._python()})"

    def _is_kept_plan(self) -> bool:
        return self.choice._is_kept_plan()

    def _is_ours(self) -> bool:
        return True


Choice = Engine | Algorithm | OwnKernel | Cublas | CublasLt | Repacked | Unfused | Rewritten


def innermost(choice: Choice) -> Choice:
    """What runs inside any copies and rewrites."""
    return innermost(choice.choice) if isinstance(choice, Repacked | Unfused | Rewritten) else choice


def named_knobs(choice: Choice) -> list[tuple[str, int]]:
    """The knobs of its `innermost`. An engine's are named as in `cudnnBackendKnobType_t`."""
    inner = innermost(choice)
    if isinstance(inner, Engine):
        return [(_KNOB_NAMES.get(knob, f"k{knob}"), value) for knob, value in inner.knobs]
    return list(getattr(inner, "knobs", ()))


def spelled_out(choice: Choice) -> str:
    """Its text for people. In `str`, which files hold, an engine's knobs go by their numbers."""
    inner = innermost(choice)
    if not isinstance(inner, Engine):
        return str(choice)
    words = [str(Engine(inner.number)), *(f"{name}={value}" for name, value in named_knobs(inner))]
    return str(choice).replace(str(inner), " ".join(words), 1)


def choice_from(record: Record) -> Choice:
    """The inverse of a choice's `_record`. Anything else raises a built-in error."""
    if record.get("unfused"):
        return Unfused(choice_from({**record, "unfused": False}))
    if "repacked" in record:
        inner = {key: value for key, value in record.items() if key != "repacked"}
        return Repacked(str(record["repacked"]), choice_from(inner))
    if "rewrite" in record:
        return Rewritten(str(record["rewrite"]), choice_from(record["choice"]))
    if "cublas" in record:
        return Cublas(MATH_TYPE.member(record["cublas"]))
    if "cublas_lt" in record:
        knobs = tuple((str(k), whole(n)) for k, n in record["knobs"])
        return CublasLt(whole(record["cublas_lt"]), knobs, MATH_TYPE.member(record["math_type"]))
    if "kernel" in record:
        return OwnKernel(str(record["kernel"]), tuple((str(k), whole(n)) for k, n in record["knobs"]))
    if "engine" in record:
        return Engine(whole(record["engine"]), tuple((whole(k), whole(n)) for k, n in record["knobs"]))
    if "_ALGO_" in record["algo"] or record["algo"].startswith("CUBLAS_GEMM_"):
        return Algorithm(getattr(t, record["algo"]), MATH_TYPE.member(record["math_type"]))
    raise ValueError(f"{record['algo']!r} is not an algorithm")


def whole(value: object) -> int:
    """A record's int."""
    if type(value) is not int or abs(value) >= 1 << 63:
        raise ValueError(f"{value!r:.40} is not a 64-bit int")
    return value


def as_choice(algo: object) -> Choice | int:
    """The choice in an `algo` argument. A bare legacy algorithm, with no math type, stays an int."""
    if cause := getattr(algo, "refusal", None) or getattr(algo, "status", None):
        raise ArgumentError(f"algo is a row that was refused: {cause!r}")
    choice = algo if isinstance(algo, Choice) else getattr(algo, "choice", algo)
    if isinstance(choice, int | Choice):
        return choice
    if hasattr(choice, "algo") and hasattr(choice, "mathType"):
        return Algorithm(choice.algo, choice.mathType)
    if isinstance(choice, np.integer):
        return int(choice)
    raise ArgumentTypeError(
        f"algo must be None, an algorithm's constant, or a row of a search or of cudnnFind*, not "
        f"{algo!r:.80}"
    )
