"""Problems and candidates as plain data, for JSON."""

from __future__ import annotations

import dataclasses
import math
from enum import Enum
from typing import Any

from cydnn._backend.engines import Engine
from cydnn._calls.generated import types as t
from cydnn._calls.options import MATH_TYPE
from cydnn.tuning.problems import Algorithm, Choice, OwnKernel, Repacked, Rewritten, Unfused
from cydnn.tuning.results import Candidate

Record = dict[str, Any]
_MEASURES = "gpu_time", "spread", "host_time", "error"


def plain(value: Any) -> Any:
    """A problem, or any part of one, in dicts, lists, strings and numbers."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return {name: plain(part) for name, part in value._asdict().items()}
    if isinstance(value, (tuple, list)):
        return [plain(part) for part in value]
    if isinstance(value, Enum):
        return value.name
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def choice_record(choice: Choice) -> Record:
    """An engine's number and knobs, or an algorithm's C name and math type."""
    if isinstance(choice, Unfused):
        return {"unfused": True, **choice_record(choice.choice)}
    if isinstance(choice, Repacked):
        return {"repacked": choice.format, **choice_record(choice.choice)}
    if isinstance(choice, Rewritten):
        return {"rewrite": choice.rewrite, "choice": choice_record(choice.choice)}
    if isinstance(choice, OwnKernel):
        return {"kernel": choice.kernel, "knobs": plain(choice.knobs)}
    if isinstance(choice, Engine):
        return {"engine": choice.number, "knobs": plain(choice.knobs)}
    return {"algo": choice.algo.name, "math_type": MATH_TYPE.word(choice.math_type)}


def choice_from(record: Record) -> Choice:
    """The inverse of `choice_record`. Anything else raises a built-in error."""
    choice: Choice
    if "rewrite" in record:
        choice = Rewritten(str(record["rewrite"]), choice_from(record["choice"]))
    elif "kernel" in record:
        named = tuple((str(knob), _whole(value)) for knob, value in record["knobs"])
        choice = OwnKernel(str(record["kernel"]), named)
    elif "engine" in record:
        knobs = tuple((_whole(knob), _whole(value)) for knob, value in record["knobs"])
        choice = Engine(_whole(record["engine"]), knobs)
    elif "_ALGO_" in record["algo"] or record["algo"].startswith("CUBLAS_GEMM_"):
        choice = Algorithm(getattr(t, record["algo"]), MATH_TYPE.member(record["math_type"]))
    else:
        raise ValueError(f"{record['algo']!r} is not an algorithm")
    choice = Repacked(str(record["repacked"]), choice) if "repacked" in record else choice
    return Unfused(choice) if record.get("unfused") else choice


def candidate_record(row: Candidate) -> Record:
    """A candidate. JSON has no infinity, so an error that is not finite becomes None."""
    measures = {name: getattr(row, name) for name in _MEASURES}
    return {
        "name": row.name,
        "choice": choice_record(row.choice),
        "math_type": MATH_TYPE.word(row.math_type),
        "notes": list(row.notes),
        "deterministic": row.deterministic,
        "workspace": row.workspace_size,
        **{name: None if n is None or not math.isfinite(n) else n for name, n in measures.items()},
        "heuristic_rank": row.heuristic_rank,
        "refusal": row.refusal,
    }


def candidate_from(record: Record) -> Candidate:
    """The inverse of `candidate_record`. Anything else raises a built-in error."""
    rank, refusal = record["heuristic_rank"], record["refusal"]
    return Candidate(
        choice_from(record["choice"]),
        MATH_TYPE.member(record["math_type"]),
        tuple(map(str, record["notes"])),
        _whole(record["workspace"]),
        **{name: None if record[name] is None else float(record[name]) for name in _MEASURES},
        heuristic_rank=None if rank is None else _whole(rank),
        refusal=None if refusal is None else str(refusal),
    )


def _whole(value: Any) -> int:
    if type(value) is not int or abs(value) >= 1 << 63:
        raise ValueError(f"{value!r:.40} is not a 64-bit int")
    return value
