"""Reading bytes as `cydnn bench` reads a file, and damaging them."""

import json
import re
import tempfile
from contextlib import suppress
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from cydnn.cli import documents, readers
from cydnn.cli.readers import sizes
from cydnn.cli.results import Result, Run
from cydnn.cli.values import InputError
from cydnn.cli.workload import collect

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)


class Listing(NamedTuple):
    records: list
    warnings: list

    def pick(self, *keys):
        """Some keys of each problem."""
        return [
            tuple(map(record.get, keys)) if keys[1:] else record[keys[0]] for record in self.records
        ]


def listed(content, size=(), **sweeps):
    """The problems in a file with this content, and the warnings."""
    warnings = []
    with tempfile.NamedTemporaryFile() as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        asked = sizes.Sizes(sweeps.get("batch", ()), sizes.named(size))
        entries = collect(readers.read(file.name, warnings.append, asked), sweeps)
    listing = documents.json_text(Run([Result.of(entry) for entry in entries]))
    return Listing(json.loads(listing)["problems"], warnings)


def refusal(content):
    """The message that the content is refused with."""
    with pytest.raises(InputError) as error:
        listed(content)
    return str(error.value)


def assert_read_or_refused(content):
    with suppress(InputError):
        assert min(listed(content).pick("count")) >= 1


_NUMBERS = [
    b"",
    b"0",
    b"-1",
    b"1",
    b"2",
    b"3.5",
    b"65536",
    b"2147483648",
    b"9" * 18,
    b"9" * 5000,
    b"1e400",
]
_MARKS = [
    *(bytes([c]) for c in b"\n\r\0\"',;\t =[](){}x#\\-\xff"),
    b"null",
    b"true",
    b"[]",
    "²".encode(),
]


@st.composite
def mutations(draw, *samples):
    """A sample in which a few numbers, words or bytes are replaced, moved or cut out."""
    data = draw(st.sampled_from(samples))
    data = data.encode() if isinstance(data, str) else data
    for _ in range(draw(st.integers(1, 3))):
        pattern = draw(st.sampled_from([rb"\d+", rb"\w+", rb".*\n", rb"(?s)."]))
        pieces = list(re.finditer(pattern, data))
        if pieces:
            piece = st.sampled_from(pieces)
            start, end = draw(piece).span()
            others = (
                st.sampled_from(_NUMBERS + _MARKS) | piece.map(re.Match.group) | st.binary(max_size=2)
            )
            data = data[:start] + draw(others) + data[end:]
    return data[: draw(st.sampled_from([None] * 7 + [len(data) // 2]))]
