"""`cydnn bench`: from the shapes that a user has to the way that each should run."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import TextIO

import cydnn
from cydnn.cli import documents, extras, flags, outputs, readers, suites, variants, workload
from cydnn.cli.readers.sizes import Sizes
from cydnn.cli.reports import script, terminal
from cydnn.cli.results import Result, Run
from cydnn.cli.runner import DeviceLost, Runner
from cydnn.cli.text import printable
from cydnn.cli.values import InputError
from cydnn.cli.workload import Entry, Request
from cydnn.runtime import driver
from cydnn.tuning.saved import Options

SUMMARY = "Time every way to run each problem, and rank the ways."
FAILED, INTERRUPTED = 1, 130
CHECKPOINT_SECONDS = 10

_LAYER = {"input": (8, 32, 28, 28), "filter": (32, 32, 3, 3)}
_BUILT_IN = Request("convolution", {**_LAYER, "padding": 1, "dtype": "float16", "format": "NHWC"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The sources, the problem's flags, and those of the search and the outputs."""
    parser.usage = "cydnn bench [SUITE | FILE]... [options]"
    parser.epilog = (
        "A LIST is one value, or several with commas, which are swept. With no problem, a small "
        "built-in one is run and checked."
    )
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="SUITE | FILE",
        help=f"{', '.join(suites.SUITES)}; or {', '.join(each.name for each in readers.FORMATS)}. "
        "A file may be compressed with gzip, bzip2 or xz, and - is standard input",
    )
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    """All but the sources."""
    flags.add_arguments(parser)
    add = parser.add_argument_group("the search").add_argument
    add("--check", action="store_true", help="compare with float64; a wrong result cannot win")
    add("--workspace-limit", type=flags.byte_count, metavar="SIZE", help="as in 64MiB")
    add("--deterministic", action="store_true", help="only ways that repeat their bits")
    add("--cold", action="store_true", help="flush the L2 cache before each timed run")
    add("--exclude", default="", metavar="ENGINES", help="never run these, as in 58,forward:5")
    add("--no-find", action="store_true", help="do not run cudnnFind* for comparison")
    add("--peer", choices=["torch"], help="also time PyTorch's own call for each problem")
    add("--cache", metavar="FILE", help="save the winners there, and search only what it lacks")
    add("--resume", nargs="?", const="", metavar="FILE", help="finish the run in FILE, or in --json's")
    add("--device", help="a GPU's number, or cpu for the NumPy reference device")
    output = parser.add_argument_group("the output")
    outputs.add_arguments(output)
    add = output.add_argument
    add("--list", action="store_true", help="print the problems and run nothing; needs no GPU")
    add("--emit", choices=["python"], help="print a script that runs the winners")


def run(
    arguments: argparse.Namespace, more: Callable[[TextIO], Iterator[Request]] | None = None
) -> int:
    """Read the problems, run them unless only a list is asked for, and write the outputs.

    `more` is another source. It takes the tables' stream, and is read after the flags are checked.
    """
    screen = _check_outputs(arguments)
    given = list(flags.requests(arguments))
    built_in = not (given or arguments.sources or more)
    sizes = flags.model_sizes(arguments)
    requests = [_BUILT_IN] if built_in else _requests(given, arguments.sources, sizes)
    if not arguments.list:  # before any source is read, since that may be a program's whole run
        extras.check_peer(arguments.peer)
        if arguments.cache is not None:
            cydnn.use_cache(arguments.cache)
    sweeps = flags.sweeps(arguments)
    recorder = variants.Recorder(sweeps, sizes)
    entries = workload.collect(recorder.passing(chain(requests, more(screen) if more else ())), sweeps)
    if not entries:
        raise InputError(f"no problem was found in {', '.join(arguments.sources)}")
    if arguments.list:
        if screen is sys.stdout:
            print(terminal.listing(entries))
        return outputs.write(arguments, Run([Result.of(entry) for entry in entries]))

    check = arguments.check or built_in
    options = Options(arguments.workspace_limit, arguments.deterministic, arguments.cold, check)
    with cydnn.Handle(_device(arguments.device, screen), exclude=arguments.exclude) as handle:
        runner = Runner(handle, entries, options, not arguments.no_find, recorder.variants(entries))
        return _benchmark(arguments, runner, screen)


def _requests(given: list[Request], sources: list[str], sizes: Sizes) -> Iterator[Request]:
    yield from given
    for source in sources:
        if source in suites.SUITES:
            yield from suites.SUITES[source]()
            continue
        if source != "-" and not os.path.lexists(source):
            raise InputError(f"{source} is neither a file nor a suite: {', '.join(suites.SUITES)}")
        try:
            for request in readers.read(source, lambda text: outputs.say(f"{source}: {text}"), sizes):  # noqa: B023
                yield request._replace(place=f"{source}: {request.place}".rstrip(": "))
        except InputError as error:
            raise error._within(source) from None


def _check_outputs(arguments: argparse.Namespace) -> TextIO:
    """Refuse, before any work, outputs that would fail or do harm. Returns where the tables go."""
    paths = outputs.paths(arguments, "cache")
    to_screen = [flag for flag, path in paths.items() if path == "-"]
    if arguments.emit:
        to_screen.append("--emit")
    outputs.check_screen(to_screen)
    if arguments.list and (arguments.emit or arguments.html):
        raise InputError("--list runs nothing, so there is nothing for --html or --emit")
    if arguments.resume == "" and arguments.json in (None, "-"):
        raise InputError("--resume needs a file: its own, or that of --json")
    outputs.check_files(paths, [path for path in arguments.sources if path not in suites.SUITES])
    return sys.stderr if to_screen else sys.stdout


def _device(asked: str | None, screen: TextIO) -> str | None:
    if asked is None and not os.environ.get("CYDNN_DEVICE") and (cause := driver.unusable()):
        print(f"{cause} Running on the reference device: the times are NumPy's.", file=screen)
        return "cpu"
    return asked


def _benchmark(arguments: argparse.Namespace, runner: Runner, screen: TextIO) -> int:
    if arguments.resume or (arguments.resume == "" and os.path.exists(arguments.json)):
        runner.resume(arguments.resume or arguments.json)
    checkpoint = arguments.json if outputs.is_file(arguments.json) else arguments.resume or None
    run, stop, status = runner.run, None, 0
    try:
        saved_at, waiting = time.monotonic(), runner.waiting()
        with _progress(len(waiting)) as begin:
            for index in waiting:
                begin(runner.entries[index])
                runner.measure(index)
                if checkpoint and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    outputs.save(checkpoint, documents.json_text(run))
                    saved_at = time.monotonic()
        # These come after the searches, whose times and memory they would disturb.
        if wanted := extras.asked_for(arguments.details, arguments.peer):
            won = [index for index, result in enumerate(run.results) if result.winner]
            with _progress(len(won)) as begin:
                for index in won:
                    begin(runner.entries[index])
                    extras.add(runner, index, wanted)
        if arguments.html or outputs.is_file(arguments.json):  # `cydnn report` may draw it later
            with suppress(cydnn.OutOfMemoryError):  # the results matter more than their roofline
                runner.measure_ceilings()
    except KeyboardInterrupt:
        stop, status = "interrupted", INTERRUPTED
    except DeviceLost as error:
        stop, status = str(error), FAILED
    # The files come first, since a closed pipe ends the program.
    if stop and not checkpoint:
        descriptor, checkpoint = tempfile.mkstemp(".json", "cydnn-bench-")
        os.close(descriptor)
    if checkpoint and checkpoint != arguments.json:
        outputs.save(checkpoint, documents.json_text(run))
    status = outputs.write(arguments, run) or status
    print(outputs.tables(arguments, run), file=screen)
    if arguments.emit:
        print(script.python(run, runner.entries), end="")
    if stop:
        outputs.say(stop)
        again = f"--resume {shlex.quote(checkpoint or '')}"
        outputs.say(
            f"{len(run.finished())} of {len(run.results)} problems are kept; to go on, add {again}"
        )
    has_failure = any(result.cause for result in run.results)
    return status or (FAILED if has_failure else 0)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Entry], None]]:
    """A bar on a terminal. It is drawn only between problems: a thread would disturb the timing."""
    if not sys.stderr.isatty():
        yield lambda entry: None
        return
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    title = progress.TextColumn(
        "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
    )
    columns = (
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        title,
    )
    settings = {"auto_refresh": False, "transient": True, "expand": True, "redirect_stdout": False}
    with progress.Progress(*columns, console=Console(stderr=True), **settings) as bar:  # type: ignore[arg-type]
        task, begun = bar.add_task("", total=total), iter(range(total))

        def begin(entry: Entry) -> None:
            text = printable(f"{entry.name} {entry.problem}".strip())
            bar.update(task, completed=next(begun), description=text, refresh=True)

        yield begin
