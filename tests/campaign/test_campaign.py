import json
import logging
import math
import os
import time
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

import cydnn
from campaign import functions, trials, workers
from campaign.families import FAMILIES
from campaign.reports import Outcome, Report, Task
from cydnn import functional as F
from cydnn.runtime.arrays import array_at
from cydnn.runtime.layouts import Layout
from cydnn.tuning.choices import Algorithm
from support import python

QUICK = {
    "product": 16,
    "convolution": 24,
    "fusion": 22,
    "rare": 24,
    "graph": 40,
    "batch_norm": 30,
    "attention": 20,
    "norm": 16,
    "functional": 2 * len(functions.FUNCTIONS),
}
SECONDS_ON_A_GPU = 3  # for each family; there, most of the time goes into compiling


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quick_campaign_finds_no_fault(handle, device, family):
    deadline = math.inf if device == "cpu" else time.monotonic() + SECONDS_ON_A_GPU
    report = Report(device)
    for index in range(QUICK[family]):
        report.add(trials.Trial(Task(family, 0, index), handle, deadline).run())
        if report.cases and time.monotonic() > deadline:
            break
    assert not report.failures, str(report)
    assert report.cases >= (QUICK[family] if device == "cpu" else 1), str(report)


def test_nan_and_infinity_are_planted_only_on_request(cpu_handle):
    def has_them(task):
        return not all(want.values.isfinite().all() for want in trials.draw(task).expected.values())

    assert not any(has_them(Task("convolution", 0, index)) for index in range(8))
    tasks = list(filter(has_them, (Task("convolution", 0, index, True) for index in range(8))))
    assert tasks
    assert [trials.Trial(task, cpu_handle).run().failures for task in tasks] == [[]] * len(tasks)


def test_the_rare_family_runs_by_its_ways_and_the_report_counts_them(cpu_handle):
    report = Report("cpu")
    for index in range(QUICK["rare"]):
        report.add(trials.Trial(Task("rare", 0, index), cpu_handle).run())
    assert set(report.own_ways["splitting"]) == {"forward", "backward_data", "backward_filter", "fused"}
    each = QUICK["rare"] // 4
    assert f"plans by small kernel: {each} forward, {each} fused" in str(report)


def test_every_function_has_an_entry():
    assert set(functions.FUNCTIONS) == {name for name in F.__all__ if name.islower()}


def spoiled(handle, spoil):
    """The outcome of a convolution with gaps in its output, where `spoil(x, y)` follows each call."""
    for index in range(0, 3000, 3):
        problem = trials.draw(task := Task("convolution", 0, index))
        x, _, y = problem.operands
        if not y.layout.dense and y.values.isnan().all():
            break
    run = problem.run

    def run_and_spoil(handle, way):
        run(handle, way)
        spoil(x, y)

    problem.run = run_and_spoil
    return trials.Trial(task, handle).run(problem)


def element(operand, offset):
    address = operand.array.ptr + offset * operand.layout.dtype.itemsize
    return array_at(address, Layout.packed(operand.layout.dtype, (1,)), -1)


def first_gap(operand):
    used = np.tensordot(operand.strides, np.indices(operand.shape), 1)
    return min(set(range(used.max())) - set(used.ravel().tolist()))


def add_a_half(x, y):
    element(y, 0).fill(float(element(y, 0).to_host()[0]) + 0.5)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (add_a_half, "wrong value: y[0, 0, 0, 0"),
        (lambda x, y: element(y, 0).view("uint8").fill(0xFF), "unwritten: y[0, 0, 0, 0"),
        (lambda x, y: element(y, -1).fill(0), "in or around y changed, the first at element -1 "),
        (lambda x, y: element(y, y.layout.reach[1]).fill(math.nan), "in or around y"),
        (lambda x, y: element(y, first_gap(y)).fill(0), "in or around y"),
        (lambda x, y: element(x, 0).fill(0), "in or around x"),
        (lambda x, y: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["value", "unwritten", "before", "after", "gap", "input", "exception"],
)
def test_a_planted_fault_is_a_failure(cpu_handle, spoil, words):
    ((_, fault),) = spoiled(cpu_handle, spoil).failures
    assert words in fault


def test_a_refusal_is_no_case_and_no_failure(cpu_handle):
    def refuse(x, y):
        raise cydnn.ArgumentError("conv: 17 is too many")

    outcome = spoiled(cpu_handle, refuse)
    assert (outcome.cases, outcome.failures) == (0, [])
    assert outcome.refusals == ["ArgumentError: # is too many"]


def test_a_fault_of_the_device_is_no_refusal(cpu_handle, monkeypatch):
    monkeypatch.setattr(trials.Trial, "device_fault", lambda self: "an illegal address")
    outcome = spoiled(cpu_handle, lambda x, y: F.relu(None))
    assert (outcome.device_lost, outcome.refusals, len(outcome.failures)) == (True, [], 1)


def test_the_engines_that_cydnn_refuses_are_grouped(cpu_handle):
    def warn(x, y):
        for message in (
            "engine 71 k2=1 gave a wrong result",
            "engine 71 gave a wrong result",
            "engine 5",
        ):
            logging.getLogger("cydnn").warning(message)

    report = Report("cpu")
    report.add(spoiled(cpu_handle, warn))
    assert "cydnn found wrong: convolution, engine 71, 2 times" in str(report)
    assert (len(report.wrong_engines), report.cases, report.failures) == (1, 1, [])


def test_each_way_that_a_search_only_lists_is_a_case(cpu_handle):
    problem = trials.draw(task := Task("convolution", 0, 0))
    (row,), run, ways = problem.search(cpu_handle), problem.run, []
    choice = Algorithm(type(row.algo)(0), row.math_type)
    problem.search = lambda handle, time_budget: [row, replace(row, choice=choice, refusal="no time")]
    problem.run = lambda handle, way: ways.append(way) or run(handle, way)
    assert trials.Trial(task, cpu_handle).run(problem).cases == 2
    assert ways == [None, choice]


def die_at_the_second_problem(connection, device, deadline):
    while True:
        task = connection.recv()
        connection.send((False, Outcome(task, way="engine 9")))
        if task.index == 1:
            os._exit(7)
        connection.send((True, Outcome(task, cases=1)))


def test_a_worker_that_dies_is_reported_and_replaced():
    tasks = (Task("graph", 5, index) for index in range(4))
    report = workers.run(tasks, Report("cpu"), jobs=1, target=die_at_the_second_problem)
    (failure,) = report.failures
    assert (failure["way"], failure["fault"]) == ("engine 9", "the worker died with exit code 7")
    assert failure["command"].endswith("--only graph:5:1")
    assert report.cases == 3


def hang(connection, device, deadline):
    connection.recv()
    connection.recv()


def test_a_worker_that_hangs_near_the_end_is_a_failure(monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE", 2)
    report = workers.run(iter([Task("graph", 5, 0)]), Report("cpu"), jobs=1, seconds=1, target=hang)
    assert [failure["fault"] for failure in report.failures] == ["the worker was silent for 2 s"]
    assert report.cut_short == 0


def test_the_line_of_a_failure_runs_its_problem_again(cpu_handle, tmp_path):
    task = Task("fusion", 3, 4)
    arguments = task.command("cpu").split()[1:]
    done = python(*arguments, "--json", tmp_path / "report.json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    here = trials.Trial(task, cpu_handle).run()
    assert list(report["families"]) == ["fusion"]
    assert (report["cases"], report["families"]["fusion"]["largest_error"]) == (
        here.cases,
        pytest.approx(here.largest_error),
    )
