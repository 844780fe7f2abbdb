"""`SearchResults`: the rows that a search gives, and their table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, overload

from cydnn._calls.options import MATH_TYPE
from cydnn.runtime import devices
from cydnn.runtime.errors import ArrayIndexError
from cydnn.tuning.candidates import Candidate, byte_size, microseconds, refusals_text
from cydnn.tuning.plan import Plan

if TYPE_CHECKING:
    from cydnn import Handle, Problem


class SearchResults(Sequence[Candidate]):
    """A search's candidates, best first and the refused last. `print` it for a table.

    If it is `saved`, it came from a cache, which has only the rows that win under some terms.
    """

    def __init__(
        self,
        handle: Handle,
        problem: Problem,
        rows: Iterable[Candidate],
        seconds: float,
        saved: bool = False,
    ) -> None:
        self.handle, self.problem, self.seconds, self.saved = handle, problem, seconds, saved
        self.device_name = devices.properties(handle.stream._ordinal).name
        self._rows = tuple(rows)
        self._best: Plan | None = None

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, index: int | slice) -> Candidate | Sequence[Candidate]:
        try:
            return self._rows[index]
        except IndexError:
            raise ArrayIndexError(f"there is no row {index} among {len(self._rows)}") from None

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def best(self) -> Plan:
        """The winner, ready to call."""
        self._best = self._best or self.plan(0)
        return self._best

    @property
    def heuristic(self) -> Candidate | None:
        """The row that would have run without a search."""
        return next((row for row in self if row.heuristic_rank == 0), None)

    def plan(self, row: int | Candidate) -> Plan:
        """Any row that ran, ready to call."""
        return Plan(self.handle, self.problem, row if isinstance(row, Candidate) else self[row])

    def __repr__(self) -> str:
        return self.table()

    def table(self, top: int | None = None) -> str:
        """The first `top` rows, and the refusals grouped by their reason."""
        ran = [row for row in self if row.ok]
        checked = any(row.error is not None for row in ran)
        lines = [["#", "GPU µs", "±", "host µs", "workspace", "det", "math", "error", "way", "notes"]]
        for rank, row in enumerate(ran[:top], 1):
            times = (microseconds(value) for value in (row.gpu_time, row.spread, row.host_time))
            lines.append([
                str(rank),
                *times,
                byte_size(row.workspace_size),
                "yes" if row.deterministic else "no",
                MATH_TYPE.word(row.math_type),
                f"{row.error or 0:.0e}",
                row.name,
                " ".join(n for n in row.notes if n not in ("nondeterministic", "tensor_core")),
            ])  # fmt: skip
        if not checked:
            lines = [line[:7] + line[8:] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = [f"{self.problem} on {self.device_name}" + (" (saved)" if self.saved else "")]
        for line in lines:
            cells = [c.rjust(w) if i < 5 else c.ljust(w) for i, (c, w) in enumerate(zip(line, widths))]  # noqa: B905
            text.append("  ".join(cells).rstrip())
        text += [f"and {len(ran) - top} slower"] if top is not None and len(ran) > top else []
        reasons = refusals_text(self)
        return "\n".join([*text, "Refused:", reasons] if reasons else text)
