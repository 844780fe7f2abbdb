"""`Kind`: all that the command needs to know of one kind of problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from cydnn.cli import values
from cydnn.cli.kinds.fields import DIRECTION, DIRECTION_WORDS, Field
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import Fields
from cydnn.tuning.problems import Problem


@dataclass(frozen=True)
class Kind:
    """A public class of problems, with a `Field` for each keyword that its `_keywords` gives."""

    name: str  # in the JSON and in tables
    title: str  # as in "a convolution"
    of: Callable[..., Problem]
    table: tuple[Field, ...]
    marks: tuple[str, ...]  # the fields that tell this kind where a file names none
    directions: tuple[str, ...] = ()  # forward first; with any, the kind has the field `direction`
    synonyms: str = ""  # of its name
    goes_without_saying: bool = False  # its fields tell it, so that labels leave out its name
    needs_kind_column: bool = False  # its marks are also common in tables of another kind
    keywords: Callable[[Fields], Fields] = dict  # from what a source gives to what `of` takes
    from_row: Callable[[Row], Fields] | None = None  # the fields that are not simply one cell each
    more_titles: Mapping[str, str] = field(default_factory=dict)  # the columns that `from_row` reads

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The table by name."""
        fields = {field.name: field for field in self.table}
        if self.directions:
            words = values.Words(**dict.fromkeys(self.directions, "") | DIRECTION_WORDS)
            fields["direction"] = DIRECTION._replace(read=words)
        return fields

    @cached_property
    def required(self) -> list[str]:
        """The fields that have no default."""
        return [field.name for field in self.table if field.required]

    @cached_property
    def titles(self) -> dict[str, str]:
        """The meaning of each title that its columns may have."""
        others = {name: field.synonyms for name, field in self.fields.items()}
        return values.synonyms(**others, **self.more_titles)

    def directions_for(self, asked: str) -> tuple[str, ...]:
        """What a direction means here. One flag may reach several kinds, whose gradients differ."""
        if asked in self.directions:
            return (asked,)
        if asked in ("all", "training"):
            return self.directions
        if asked.startswith("backward") and self.directions[1:]:
            return self.directions[1:]
        raise values.InputError(
            f"{self.title}'s direction must be {', '.join(self.directions)} or all, not {asked!r}"
        )

    def make(self, **fields: values.Value) -> Problem:
        """The problem, in one direction."""
        return self.of(**self.keywords(fields))
