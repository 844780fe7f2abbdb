"""A pytest plugin. It ends a run by saying what was skipped, with one line for each reason."""

import re
from collections import Counter, defaultdict

import pytest

import cydnn
from cydnn.runtime import libraries

_NAMES = {"torch": "PyTorch", "cupy": "CuPy", "jax": "JAX", "scipy": "SciPy", "sklearn": "scikit-learn"}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """xdist keeps one report for each place of a skip, and many files skip in one module of support."""
    report = yield
    if report.skipped:
        report.longrepr = str(collector.path), *report.longrepr[1:]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """With CUDA 12's libraries, a test skips where cydnn says that a feature needs a newer one."""
    try:
        return (yield)
    except cydnn.Error as error:
        need = re.search(r"needs (cuDNN|cuBLAS) \d+\.\d+", str(error))
        if need and libraries.cudnn_cuda() < 13:
            pytest.skip(need[0])
        raise


def _reason(report):
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if missing := re.match(r"could not import '(\w+)", reason):
        return f"needs {_NAMES.get(missing[1], missing[1])}"
    return reason.partition("\n")[0]


def _counted(count, thing):
    return f"{count:,} {thing}" if count == 1 else f"{count:,} {thing}s"


def pytest_terminal_summary(terminalreporter):
    groups = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", ()):
        groups[_reason(report)]["whole file" if report.when == "collect" else "test"] += 1
    if groups:
        terminalreporter.section("what was skipped")
    for reason, counts in sorted(groups.items(), key=lambda group: (-group[1].total(), group[0])):
        amounts = " and ".join(_counted(count, thing) for thing, count in sorted(counts.items()))
        terminalreporter.line(f"{reason}: {amounts}")
