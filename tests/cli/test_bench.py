import csv
import json
import os
import pty
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

import cydnn
from cydnn.cli import bench, documents, flags, main, runner
from cydnn.cli.reports import terminal
from support import environment_for, python

SMALL = ["--input", "2x8x9x9", "--filter", "4x8x3x3"]
RNN = ["--cell", "gru", "--hidden-size", "8", "--steps", "3", "--batch", "2"]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `cydnn bench` here, and gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        device = [] if "--list" in arguments else ["--device", str(run.device)]
        try:
            status = main(["bench", *map(str, arguments), *device])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    run.device = "cpu"
    return run


def listed(command, *arguments):
    status, output, _ = command(*arguments, "--list", "--json", "-")
    assert status == 0
    return json.loads(output)["problems"]


def test_without_a_gpu_it_says_so_and_labels_the_result():
    result = python("-m", "cydnn", "bench", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stderr) == (0, "")
    first, second, *_ = result.stdout.splitlines()
    assert first.startswith("No GPU")
    assert "on reference device" in second
    assert "checked against float64" in second


def test_a_listing_has_each_field_in_cudnns_order(command):
    arguments = ["--input", "2x8x5x9x9", "--filter", "4x4x1x3x3", "--padding", "0x1x2", "--stride", "2"]
    status, output, _ = command(
        *arguments, "--groups", "2", "--format", "ndhwc", "--list", "--json", "-"
    )
    problem = {
        "kind": "convolution", "name": "", "input": [2, 8, 5, 9, 9], "filter": [4, 4, 1, 3, 3],
        "padding": [0, 1, 2], "stride": [2, 2, 2], "dilation": [1, 1, 1], "groups": 2,
        "dtype": "float32", "format": "NHWC", "direction": "forward", "count": 1,
    }  # fmt: skip
    assert (status, json.loads(output)) == (0, {"format_version": 1, "problems": [problem]})


def test_lists_sweep_and_equal_problems_merge(command):
    found = listed(
        command, *SMALL, "--dtype", "fp16,float32", "--direction", "all", "--stride", "1,1x1,2"
    )
    assert len({(p["dtype"], p["direction"], tuple(p["stride"])) for p in found}) == len(found) == 12
    assert [p["direction"] for p in listed(command, *RNN, "--direction", "all")] == [
        "forward",
        "training",
    ]


def test_flags_for_the_sums_and_the_filter_hold_beside_those_for_the_type_and_the_format(command):
    settings = [
        "--dtype",
        "fp16",
        "--compute-type",
        "fp16",
        "--format",
        "NHWC",
        "--filter-format",
        "NCHW",
    ]
    (found,) = listed(command, *SMALL, *settings)
    assert (found["compute_type"], found["filter_format"]) == ("float16", "NCHW")


def test_flags_come_before_a_suites_values(command):
    found = listed(command, "resnet50", "--batch", "1", "--dtype", "bf16")
    assert {(p["input"][0], p["dtype"]) for p in found} == {(1, "bfloat16")}
    assert sum(p["count"] for p in found) == 53


@pytest.mark.parametrize(
    "arguments",
    [
        [*SMALL, "--padding", "0x2", "--dilation", "2", "--mode", "convolution", "--math-type", "fma"],
        [
            *SMALL,
            "--format",
            "NHWC",
            "--filter-format",
            "NCHW",
            "--dtype",
            "fp16",
            "--compute-type",
            "fp16",
        ],
        ["--input", "2x8x9", "--filter", "8x1x3", "--groups", "8", "--direction", "wgrad"],
        [
            *RNN,
            "--cell",
            "lstm",
            "--projection-size",
            "4",
            "--layers",
            "2",
            "--bidirectional",
            "--bias",
            "none",
        ][2:],
    ],
)
def test_each_result_has_the_command_that_repeats_it(command, arguments):
    _, output, _ = command(*arguments, "--workspace-limit", "1KiB", "--deterministic", "--json", "-")
    first = json.loads(output)
    _, output, _ = command(*shlex.split(first["problems"][0]["command"])[2:], "--json", "-")
    again = json.loads(output)
    assert again["problems"][0]["title"] == first["problems"][0]["title"]
    assert again["environment"]["options"] == first["environment"]["options"]
    assert listed(command, *shlex.split(first["problems"][0]["command"])[2:]) == listed(
        command, *arguments
    )


@pytest.mark.parametrize("problem", [[*SMALL, "--direction", "all"], [*RNN, "--direction", "training"]])
def test_a_run_writes_every_output_and_a_script_that_works(command, device, problem, tmp_path):
    command.device = device
    outputs = ["--json", "a.json", "--csv", "a.csv", "--html", "a.html", "--emit", "python"]
    status, script, tables = command(*problem, "--check", "--cold", *outputs)
    assert status == 0
    document = json.loads((tmp_path / "a.json").read_text())
    assert document["environment"]["ceilings"]["flops_per_second"]["float32"] > 0
    assert max(len(line) for line in tables.splitlines() if "$ cydnn" not in line) <= 80
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == sum(len(p["candidates"]) for p in document["problems"])
    assert "<svg" in (tmp_path / "a.html").read_text()

    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")
    for record, line in zip(document["problems"], result.stdout.splitlines(), strict=True):
        winner = record["candidates"][0]
        assert winner["error"] < 1e-2
        assert f"{record['title']} by {winner['name']}" in line


@pytest.mark.gpu
def test_the_heuristic_and_find_are_placed_against_the_winner(command):
    command.device = 0
    status, output, _ = command()
    assert status == 0
    assert all(words in output for words in ("heuristic chose", "Find chose", "Refused:", "TFLOP/s"))
    assert max(len(line) for line in output.splitlines() if "$ cydnn" not in line) <= 80


def test_the_total_is_weighted_by_count(command):
    _, output, _ = command(*SMALL, "--stride", "1,2", "--json", "-")
    document = json.loads(output)
    for record, count, times in zip(
        document["problems"], (3, 1), ((1e-5, 2e-5), (5e-5, 5e-5)), strict=True
    ):
        row = cydnn.Candidate._from_record(record["candidates"][0] | {"host_time": None})
        rows = [replace(row, gpu_time=time, heuristic_rank=1 - i) for i, time in enumerate(times)]
        record |= {"count": count, "candidates": [row._record() for row in rows], "find": 0}
    report = terminal.report(documents.run_from(document), False, None)
    (total,) = (line for line in report.splitlines() if "total" in line)
    assert [total.split()[index] for index in (0, 1, 3, 4)] == ["4", "80.0", "1.38", "1.00"]


def test_a_layers_name_stays_text(command, tmp_path):
    name = "\x1b[2J[red]\nraise SystemExit(7)\r#'\"\\"
    record = listed(command, *SMALL)[0] | {"name": name}
    (tmp_path / "named.json").write_text(json.dumps({"format_version": 1, "problems": [record]}))
    status, script, tables = command("named.json", "--emit", "python")
    assert status == python("-c", script).returncode == 0
    for text in tables, command("named.json", "--list")[1]:
        assert "\\x1b[2J[red]\\nraise" in text
        assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--input", "2,8,9,9"], "join its sizes with x"),
        (["--input", "2x8x9x9"], "--input describes a convolution, which also needs --filter"),
        (["--stride", "2", "resnet50"], "also needs --input and --filter"),
        (RNN[:-2], "also needs --batch"),
        ([*SMALL, "--groups", "2"], "the filter needs 4 channels"),
        ([*SMALL, "--dtype", "float17"], "'float17' is not an element type"),
        ([*SMALL, "--direction", "sideways"], "direction must be"),
        ([*SMALL, "--padding", "-1"], "not a whole number"),
        ([*SMALL, "--workspace-limit", "lots"], "such as 4096 or 64MiB"),
        (["resnet51"], "neither a file nor a suite: resnet50"),
        (["table.csv"], "table.csv: line 3"),
        (["table.csv", "--csv", "./table.csv"], "would overwrite an input"),
        (["--json", "a", "--cache", "a"], "would overwrite the file of --json"),
        (["--json", "-", "--csv", "-"], "cannot use standard output"),
        (["--json", "missing/a.json"], "not a file in a folder that can be written"),
        (["--cache", "table.csv"], "is corrupt"),
        (["--resume"], "--resume needs a file"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(command, tmp_path, arguments, words):
    table = "n,c,h,w,k,r,s\n1,2,8,8,4,3,3\n1,2,8,8,4,9,9\n"
    (tmp_path / "table.csv").write_text(table)
    status, output, errors = command(*arguments)
    assert (status, output) == (2, "")
    assert words in errors
    assert (tmp_path / "table.csv").read_text() == table


@pytest.mark.parametrize(
    ("text", "count"),
    [("4096", 4096), ("64MiB", 64 << 20), ("1.5g", 3 << 29), ("2 MB", 2_000_000), ("0", 0)],
)
def test_sizes_have_their_usual_meanings(text, count):
    assert flags.byte_count(text) == count


@pytest.fixture
def searches(monkeypatch):
    """The batch of each search. One whose batch is a key of `faults` raises that value."""
    real, batches = cydnn.ConvolutionProblem.search, []

    def search(problem, handle, **options):
        batches.append(problem.x.shape[0])
        if fault := search.faults.get(batches[-1]):
            raise fault
        return real(problem, handle, **options)

    search.batches, search.faults = batches, {}
    monkeypatch.setattr(cydnn.ConvolutionProblem, "search", search)
    return search


THREE = [*SMALL, "--batch", "1,2,3"]


def test_a_failing_problem_does_not_end_the_run(command, searches):
    searches.faults[2] = cydnn.NotSupportedError("no engine", 3000)
    status, output, _ = command(*THREE)
    assert (status, searches.batches) == (1, [1, 2, 3])
    assert "FAILED: no engine" in output
    assert "1 problem failed" in output


@pytest.mark.parametrize("output", [[], ["--json", "a.json"]])
def test_ctrl_c_keeps_what_was_finished_and_the_run_resumes(
    command, searches, output, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    searches.faults[2] = KeyboardInterrupt()
    status, tables, errors = command(*THREE, *output)
    assert status == 130
    assert "Winner" in tables
    assert "1 of 3 problems are kept" in errors
    searches.faults.clear()
    advice = shlex.split(errors.rpartition("add ")[2])
    assert command(*THREE, *output, *advice)[0] == 0
    assert searches.batches == [1, 2, 2, 3]
    assert all(p["candidates"] for p in json.loads((tmp_path / advice[1]).read_text())["problems"])


def test_a_killed_run_has_left_a_checkpoint(command, searches, monkeypatch):
    monkeypatch.setattr(bench, "CHECKPOINT_SECONDS", -1)
    searches.faults[3] = SystemExit(137)
    assert command(*THREE, "--json", "a.json")[0] == 137
    searches.faults.clear()
    assert command(*THREE, "--json", "a.json", "--resume")[0] == 0
    assert searches.batches == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("other", "words"), [([*THREE, "--cold"], "it has options"), (SMALL, "2 of its results")]
)
def test_another_run_cannot_be_resumed_and_is_left(command, tmp_path, other, words):
    command(*THREE, "--json", "a.json")
    before = (tmp_path / "a.json").read_text()
    status, _, errors = command(*other, "--json", "a.json", "--resume")
    assert (status, (tmp_path / "a.json").read_text()) == (2, before)
    assert words in errors


@pytest.mark.gpu
def test_a_fatal_cuda_error_keeps_what_was_finished(tmp_path):
    code = """if True:
        import sys, cydnn, cydnn.cli
        from cydnn.runtime.arrays import array_at
        from cydnn.runtime.layouts import Layout
        real = cydnn.ConvolutionProblem.search
        def search(problem, handle, **options):
            if problem.x.shape[0] == 2:  # a kernel of ours, writing where there is no memory
                array_at(4096, Layout.packed("float64", (4,)), 0).fill(1).to_host()
            return real(problem, handle, **options)
        cydnn.ConvolutionProblem.search = search
        sys.exit(cydnn.cli.main(sys.argv[1:]))
    """
    arguments = ["bench", *THREE, "--json", tmp_path / "a.json"]
    result = python("-c", code, *arguments)
    assert result.returncode == 1
    assert "CUDA failed" in result.stderr
    assert "Traceback" not in result.stderr
    first, second, third = json.loads((tmp_path / "a.json").read_text())["problems"]
    assert first["candidates"]
    assert "cuCtxSynchronize: CUDA_ERROR" in second["failure"]
    assert "candidates" not in third
    assert python("-m", "cydnn", *arguments, "--resume").returncode == 0


def test_a_lost_device_ends_the_run_and_its_problem_is_tried_last(command, searches, monkeypatch):
    def synchronize(device):
        if searches.batches == [1, 2]:
            raise cydnn.CudaError("illegal address", 700)

    monkeypatch.setattr(runner.cydnn, "synchronize", synchronize)
    assert command(*THREE, "--json", "a.json")[0] == 1
    assert command(*THREE, "--json", "a.json", "--resume")[0] == 0
    assert searches.batches == [1, 2, 3, 2]


def test_a_cache_spares_the_second_run_its_search(command):
    runs = [json.loads(command(*SMALL, "--cache", "c.json", "--json", "-")[1]) for _ in range(2)]
    first, second = (document["problems"][0] for document in runs)
    assert (first["saved"], second["saved"]) == (False, True)
    assert first["candidates"][0] == second["candidates"][0]


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "cydnn", "bench", *THREE, "--device", "cpu"]
    environment = environment_for(TERM="xterm", COLUMNS="100")
    subprocess.run(arguments, stderr=theirs, stdout=subprocess.DEVNULL, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert "2/3" in shown
    assert "forward 3x8x9x9" in shown


def test_a_full_disk_under_standard_output_is_one_line():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "cydnn", "bench", "vgg16", "--list"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment_for())
    assert (result.returncode, result.stderr) == (1, b"cydnn: [Errno 28] No space left on device\n")


GEMM = ["--m", "4", "--n", "5", "--k", "6"]


def gemms(command, *arguments):
    return [(p["m"], p["n"], p["k"], p["transpose"], p["batch"]) for p in listed(command, *arguments)]


def test_a_gemms_gradients_are_gemms_in_the_shapes_of_its_factors(command):
    linear = [(4, 5, 6, "NT", 1), (4, 6, 5, "NN", 1), (5, 6, 4, "TN", 1)]
    assert gemms(command, *GEMM, "--transpose", "nt", "--direction", "all") == linear
    other = [(4, 5, 6, "TN", 2), (6, 4, 5, "NT", 2), (6, 5, 4, "NN", 2)]
    assert gemms(command, *GEMM, "--transpose", "TN", "--direction", "all", "--batch", 2) == other
    assert "also needs --k" in command(*GEMM[:4])[2]


@pytest.mark.parametrize(
    ("text", "transpose", "batch"),
    [
        ("M,N,K\n4,5,6\n", "NN", 1),
        ("k;m;n;a_t;b_t;batch\n6;4;5;false;true;3\n", "NT", 3),
        ('[{"m": 4, "n": 5, "k": 6, "transpose": "tn"}]', "TN", 1),
    ],
)
def test_a_file_with_m_n_and_k_is_of_gemms(command, tmp_path, text, transpose, batch):
    (tmp_path / "shapes").write_text(text)
    assert gemms(command, "shapes") == [(4, 5, 6, transpose, batch)]


def test_a_summary_of_gemms_has_what_runs_with_no_search_and_no_find(command):
    status, screen, _ = command(*GEMM, "--direction", "all")
    assert status == 0 and "weighted by count" in screen and "heur." in screen and "Find" not in screen


def test_gemms_go_through_every_output_beside_other_problems(command, device, tmp_path):
    command.device = device
    problems = [*GEMM, "--transpose", "NN,TT", *SMALL, *RNN]
    outputs = ["--json", "a.json", "--csv", "a.csv", "--html", "a.html", "--emit", "python"]
    status, script, screen = command(*problems, "--check", *outputs)
    assert status == 0 and "CUBLAS_GEMM_DEFAULT" in screen
    assert "gemm TT m 4 n 5 k 6 batch 2" in (tmp_path / "a.html").read_text()
    assert listed(command, "a.csv") == listed(command, "a.json") == listed(command, *problems)
    last = json.loads((tmp_path / "a.json").read_text())["problems"][-1]
    assert gemms(command, *shlex.split(last["command"])[2:]) == [(4, 5, 6, "TT", 2)]
    assert python("-c", script).stdout.count("<Plan: gemm") == 2
