"""Real cuDNN logs, cut down to the records that matter, and ways to take them apart."""

import gzip
import io
import re
from functools import cache

from cydnn.cli.readers import log
from cydnn.cli.workload import collect
from support import ROOT


@cache
def recorded(name):
    """A log of tests/cli/logs. cudnn8 is cuDNN 8.9's, and the others are 9.19's."""
    return gzip.decompress((ROOT / "tests" / "cli" / "logs" / f"{name}.log.gz").read_bytes())


def records(name, function=""):
    """A log's records, each as cuDNN writes it, of all functions or of those that match."""
    found = re.findall(rb"(?s)\n[IWE]! CuDNN .*?! Process=.*?\n\n", recorded(name))
    return [record for record in found if re.search(b"function cudnn" + function.encode(), record)]


def executions(name):
    """The records that ran something."""
    convolution = "Convolution(Forward|BackwardData|BackwardFilter|BiasActivationForward)"
    ran = rf"({convolution}|BackendExecute|RNNForward)\("
    return [record for record in records(name, ran) if b"i!     handle" in record]


def changed(record, *pairs):
    """The record with each text, which it must have, replaced by another."""
    for old, new in pairs:
        assert old.encode() in record
        record = record.replace(old.encode(), new.encode())
    return record


def entries(data, **sweeps):
    """A log's problems, and its warnings."""
    warnings = []
    return collect(log.requests(io.BytesIO(data), warnings.append), sweeps), warnings


def labelled(data, label):
    """The lines of a log, each with a label in front."""
    return [label + line for line in data.splitlines(keepends=True)]


def shuffled(sources, random):
    """The items of all sources in a random order that keeps each source's own."""
    turns = [index for index, source in enumerate(sources) for _ in source]
    random.shuffle(turns)
    rests = [iter(source) for source in sources]
    return b"".join(next(rests[index]) for index in turns)
