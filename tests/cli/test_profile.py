"""`cydnn profile`, on small programs. With no GPU, they write real records where cuDNN would."""

import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from cydnn.cli import documents, main, program
from support import ROOT, environment_for
from support.logs import executions

PRELUDE = f"""
import os, signal, subprocess, sys, time

def call(times=1):
    assert os.environ["CUDNN_LOGLEVEL_DBG"] == "3"
    with open(os.environ["CUDNN_LOGDEST_DBG"].replace("%i", str(os.getpid())), "ab") as file:
        file.write({executions("legacy")[0]!r} * times)
"""


@pytest.fixture(autouse=True)
def temporary(monkeypatch):
    """The folder for temporary files, which each test must leave empty."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setenv("PYTHONPATH", environment_for()["PYTHONPATH"])
        yield Path(folder)
        assert not list(Path(folder).glob("cydnn-profile-*"))


def command(code, *arguments):
    return [sys.executable, "-c", PRELUDE + code, *arguments]


@pytest.fixture
def profile(capfd):
    def counts_of(code, *flags, arguments=()):
        """The exit status, the count of each problem, and what was said."""
        status = main(["profile", "--list", "--json", "-", *flags, "--", *command(code, *arguments)])
        output, said = capfd.readouterr()
        return (
            status,
            [each["count"] for each in json.loads(output)["problems"]] if output else [],
            said,
        )

    return counts_of


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z" not in stat.read_text()


def test_a_program_is_benchmarked_as_its_kept_log_is(tmp_path, capfd):
    log, first, second = (str(tmp_path / name) for name in ("calls.log.gz", "a.json", "b.json"))
    flags = "--device", "cpu", "--json"
    assert (
        main(["profile", "--keep-log", log, *flags, first, "--", *command("call(3); print('hi')")]) == 0
    )
    assert capfd.readouterr().out.startswith("hi\n")
    assert gzip.decompress(Path(log).read_bytes()).strip() == (executions("legacy")[0] * 3).strip()
    assert main(["bench", log, *flags, second]) == 0
    (profiled,), (benched,) = (documents.load(path).results for path in (first, second))
    assert (profiled.identity(), profiled.used) == (benched.identity(), benched.used)
    assert [use.calls for use in profiled.used] == [3]


def test_the_arguments_reach_the_program_as_they_are(profile):
    words = ["--batch", "4", "--", "$(echo a) b; *", ""]
    status, counts, said = profile("call(); print(sys.argv[1:])", arguments=words)
    assert (status, counts, said) == (0, [1], f"{words}\n")


def test_all_processes_count_even_one_that_outlives_the_first(profile):
    code = "for n in 1, 2, 4:\n if not os.fork(): time.sleep(n / 20); call(n); os._exit(0)\ncall(8)"
    assert profile(code) == (0, [15], "")


@pytest.mark.parametrize(
    ("end", "how"), [("sys.exit(3)", "exit status 3"), ("os.kill(os.getpid(), 9)", "signal 9 (Killed)")]
)
def test_a_failing_program_is_reported_with_what_it_ran(end, how, profile):
    status, counts, said = profile(f"call(2); {end}")
    assert (status, counts) == (1, [2]) and f"failed with {how}" in said


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("pass", 2, "did not call cuDNN"),
        ("sys.exit(4)", 1, "exit status 4\n"),
        ("import cydnn; cydnn.TensorDescriptor((1, 2, 3, 4))", 2, "used cuDNN, but ran nothing"),
    ],
    ids=["no cuDNN", "failure", "real descriptors"],
)
def test_a_program_with_nothing_to_benchmark_says_why(code, status, words, profile):
    found, counts, said = profile(code)
    assert (found, counts) == (status, []) and words in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give the program"),
        (["--", "no-such-program"], "'no-such-program' cannot be run: No such file"),
        (["--", "python train.py"], "no shell is used"),
        (["--", __file__], "Permission denied"),
    ],
)
def test_a_command_that_cannot_be_run_is_bad_input(words, message, capfd):
    assert main(["profile", *words]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ["--batch", "x"],
        ["--keep-log", "no/such/log"],
        ["--keep-log", "a", "--csv", "a"],
        ["--keep-log", "train.py"],
        ["--device", "abacus"],
        ["--exclude", "x"],
        ["--resume", "missing.json"],
    ],
    ids=" ".join,
)
def test_bad_flags_are_refused_before_the_program_runs(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("open('ran', 'w')")
    assert main(["profile", *flags, "--", sys.executable, "train.py"]) == 2
    assert os.listdir() == ["train.py"] and Path("train.py").read_text() == "open('ran', 'w')"


def test_the_real_cudnn_writes_the_log_from_each_process(profile):
    calls = "from support.replays import *; log_plausible_calls(['cudnnConvolutionForward'] * 3)"
    assert profile(f"sys.path.append({str(ROOT / 'include')!r}); {calls}")[:2] == (0, [3])


def test_a_temporary_folder_that_cudnn_would_misread_is_refused(profile, temporary, monkeypatch):
    (temporary / "%d").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary / "%d"))
    status, _, said = profile("call()")
    assert status == 2 and "TMPDIR" in said


def test_the_limit_ends_even_a_program_that_ignores_signals(profile, monkeypatch):
    monkeypatch.setattr(program, "GRACE_SECONDS", 0.1)
    code = "for n in 2, 15: signal.signal(n, signal.SIG_IGN)\ncall(100); time.sleep(60); call()"
    status, counts, said = profile(code, "--log-limit", "10KiB")
    assert status == 0 and 0 < counts[0] <= 100 and "passed 10.0 KiB (--log-limit)" in said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_process_and_ctrl_c_still_reports(number):
    code = "call(2); child = os.fork()\nif child: print(os.getpid(), child, flush=True)\ntime.sleep(60)"
    words = [sys.executable, "-m", "cydnn", "profile", "--device", "cpu", "--", *command(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        words, **pipes, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as process:
        pids = process.stdout.readline().split()
        time.sleep(0.2)
        process.send_signal(number)
        output, said = process.communicate(timeout=50)
    assert process.returncode == 128 + number and len(pids) == 2 and not any(map(is_alive, pids))
    assert ("was interrupted" in said, "Winner" in output) == (number == signal.SIGINT,) * 2


@pytest.mark.parametrize("flag", ["--peer", "--cache"])
def test_a_missing_peer_or_a_bad_cache_is_found_before_the_program_runs(flag, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cydnn.torch._internal", None)
    cache, mark = tmp_path / "cache.json", tmp_path / "ran"
    cache.write_text("no searches")
    value = "torch" if flag == "--peer" else str(cache)
    program_words = command("call(); open(sys.argv[1], 'w').close()", str(mark))
    assert main(["profile", "--device", "cpu", flag, value, "--", *program_words]) != 0
    assert not mark.exists()
