"""`SearchResults`: the rows that a search gives, and their table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, overload

from cydnn.runtime import devices
from cydnn.runtime.errors import ArrayIndexError
from cydnn.tuning.candidates import Candidate, refusals_text
from cydnn.tuning.plan import Plan
from cydnn.tuning.tables import columns_for, ranked, table_of

if TYPE_CHECKING:
    from cydnn import Handle, Problem


class SearchResults(Sequence[Candidate]):
    """A search's candidates, best first and the refused last. `print` it for a table.

    Parameters
    ----------
    handle, problem
        What was searched, and on which handle. The plans of its rows belong to them.
    rows
        The candidates, in their order.
    seconds
        How long the search took.
    saved
        Whether it came from a cache, which has only the rows that win under some terms.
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
        """Any row that ran, ready to call.

        Parameters
        ----------
        row
            A `Candidate` of this search, or its index.
        """
        return Plan(self.handle, self.problem, row if isinstance(row, Candidate) else self[row])

    def __repr__(self) -> str:
        return self.table()

    def table(self, top: int | None = None) -> str:
        """The rows as text, and then the refusals, grouped by their reason.

        Parameters
        ----------
        top
            How many of the best rows to show. By default it is all of them.
        """
        nbytes = sum(layout.nbytes for layout in self.problem.layouts)
        ran = [row for row in ranked(self, self.problem.flops, nbytes) if row.ok]
        lines = [f"{self.problem} on {self.device_name}" + (" (saved)" if self.saved else "")]
        lines += table_of(columns_for(ran).values(), ran[:top])
        if top is not None and len(ran) > top:
            lines.append(f"and {len(ran) - top} slower")
        if reasons := refusals_text(self):
            lines += ["Refused:", reasons]
        return "\n".join(lines)
