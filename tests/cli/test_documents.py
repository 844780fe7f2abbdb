import argparse
import gzip
import json
import random
import re

import pytest

from cydnn.cli import compare, documents
from cydnn.cli.reports.html import page
from cydnn.cli.reports.spreadsheet import csv_text
from cydnn.cli.reports.terminal import report
from cydnn.cli.results import Use
from cydnn.cli.values import InputError
from support.results import candidate, document, listed, problem, refused, varied

ODD = [None, True, 0, -1, 1, 99, 10**29, 10**400, 0.0, 1e-320, 1e-59, 1e59, 1e308, float("nan")]
ODD += [float("inf"), "", "<b>\ud800\x1b", [], [[]], [1], {}, {"a": {}}]


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "results.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return documents.load(path)

    return load


@pytest.mark.parametrize("content", [varied(), {"format_version": 1, "problems": [listed()]}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_comes_back_as_it_was_written(load, content, encoding):
    assert json.loads(documents.json_text(load(json.dumps(content).encode(encoding)))) == content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cydnn bench --json"),
        (b'{"format_version": 1, "prob', "line 1, column 23: bad JSON"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b"name,kind\n", "cydnn bench --json"),
        ({"format_version": 1, "searches": []}, "cydnn bench --json"),
        ({"format_version": 2, "problems": 7}, "newer"),
        ({"format_version": True, "problems": []}, "format_version is True"),
        (document(listed(count=-1)), "problems[0].count must be a whole number"),
        (document(listed(input=[[1]])), "problems[0].input must be a plain value"),
        (document(listed(), listed(name="again")), "problems[1] repeats problems[0]"),
        (document(listed(candidates=[])), "problems[0] has no 'title'"),
        (document(problem(1, candidate(float("nan")))), "problems[0].candidates[0].gpu_time must be"),
        (document(problem(1, candidate(), find=1)), "find is past the last candidate"),
        (document(problem(1, candidate(choice={"magic": 1}))), "candidates[0] is not a candidate"),
        (document(problem(1, candidate(used=-1))), "candidates[0].used must be a whole number"),
        (document(options={}), "environment.options has no 'workspace_limit'"),
        ({"format_version": 1, "problems": [problem()]}, "no environment"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_document_is_refused_with_its_name_and_the_cause(load, content, cause):
    with pytest.raises(InputError, match=rf"results\.json: .*{re.escape(cause)}"):
        load(content)


@pytest.mark.parametrize("name", ["missing.json", "."])
def test_a_file_that_cannot_be_read_is_bad_input(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        documents.load(tmp_path / name)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_PROBLEMS"])
def test_a_document_past_a_limit_is_refused(load, monkeypatch, limit):
    monkeypatch.setattr(documents, limit, 3)
    with pytest.raises(InputError, match="more than|larger than"):
        load(varied())


def test_identity_is_the_shapes_and_settings_alone():
    def identity(record):
        return documents.run_from(document(record)).results[0].identity()

    renamed = dict(reversed(problem(1, candidate(), name="other", count=9).items()))
    assert len({identity(listed(1)), identity(renamed)}) == 1
    for other in listed(2), listed(1, math_type="fma"), listed(1, kind="rnn"):
        assert identity(other) != identity(listed(1))


def test_the_programs_own_choices_are_kept_with_their_candidates(load):
    content = document(problem(1, candidate(10, 1), candidate(12, 2, used=5), refused() | {"used": 2}))
    run = load(content)
    assert run.results[0].used == (Use(candidate=1, calls=5), Use(candidate=2, calls=2))
    assert json.loads(documents.json_text(run)) == content


def places(value):
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def profiled():
    content = varied()
    winner, second, _, refusal = content["problems"][0]["candidates"]
    peer = {"library": "torch", "version": "2", "gpu_time": 2e-5, "host_time": 3e-5, "refusal": None}
    winner |= {"kernels": ["a", "b"], "peer": peer}
    second["used"], refusal["used"] = 2, 1
    return content


def swept():
    return document(*(problem(n, candidate(), dtype=t) for n in (1, 2) for t in ("float16", "float32")))


def test_kernels_and_a_peer_come_back_as_they_were_written(load):
    assert json.loads(documents.json_text(load(profiled()))) == profiled()


def damaged(rng):
    content = rng.choice([varied, profiled, swept])()
    parent, key = rng.choice(list(places(content)))
    parent[key] = rng.choice(ODD)
    if rng.random() < 0.15:
        del parent[key]
    data = bytearray(json.dumps(content).encode())
    if rng.random() < 0.15:
        start = rng.randrange(len(data))
        data[start : start + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
    return bytes(data)


def test_any_damage_gives_a_clear_error_or_a_document_that_every_report_takes(load, tmp_path):
    before, after = tmp_path / "before.json", tmp_path / "results.json"
    before.write_text(json.dumps(varied()))
    arguments = argparse.Namespace(before=before, after=after, threshold="5", fail_on_regression=True)
    rng, messages, accepted = random.Random(0), [], 0
    for _ in range(400):
        try:
            content = load(damaged(rng))
            compare.run(arguments)
        except InputError as error:
            messages.append(str(error))
            continue
        accepted += 1
        (csv_text(content) + page(content) + report(content, True, 1)).encode()
    assert min(accepted, len(messages)) > 50
    assert all(message.isprintable() and "results.json: " in message for message in messages)


def test_a_gzipped_document_is_read_and_a_cut_one_refused(tmp_path):
    content, path = {"format_version": 1, "problems": []}, tmp_path / "a.json.gz"
    path.write_bytes(gzip.compress(json.dumps(content).encode()))
    assert documents.load(path).results == []
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="gzip data is cut off"):
        documents.load(path)
