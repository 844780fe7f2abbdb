"""Runs a benchmark's problems, and fills in its results document."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import cydnn
from cydnn.cli import documents, flags
from cydnn.cli.info import cuda_text
from cydnn.cli.workload import Entry, InputError, Record
from cydnn.runtime import copies, devices, driver, libraries
from cydnn.runtime.arrays import empty
from cydnn.tuning.convolution import ConvolutionProblem
from cydnn.tuning.scratch import Scratch
from cydnn.tuning.timing import Replay, Stopwatch, Work
from cydnn.tuning.ways import REFUSALS


class DeviceLost(cydnn.Error):
    """CUDA has failed in a way that only a new process mends."""


class Run:
    """A run of `entries` on a handle. `document` is whole at every moment."""

    def __init__(self, handle: Any, entries: list[Entry], options: Record, find: bool) -> None:
        self.handle, self.entries, self.options, self.find = handle, entries, options, find
        on_gpu = handle.device != "cpu"
        self.environment: Record = {
            "gpu": devices.properties(handle.stream._ordinal).name,
            "cudnn": libraries.version_text(cydnn.cudnn_version()),
            "cuda_driver": cuda_text(driver.call(None, "cuDriverGetVersion")) if on_gpu else None,
            "cydnn": cydnn.__version__,
            "python": platform.python_version(),
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "reference_device": not on_gpu,
            "options": options,
        }
        self.problems = [entry.record for entry in entries]
        self.document = {
            "format_version": documents.FORMAT_VERSION,
            "environment": self.environment,
            "problems": self.problems,
        }

    def resume(self, path: str) -> None:
        """Take over the results of an earlier run of the same problems."""
        earlier = documents.load(path)
        for name in ("gpu", "cudnn", "options"):
            then, now = earlier.get("environment", {}).get(name), self.environment[name]
            if then != now:
                raise InputError(f"{path} cannot be resumed: it has {name} {then}, and this run {now}")
        finished = {documents.identity(p): p for p in earlier["problems"] if "candidates" in p}
        for index, record in enumerate(self.problems):
            self.problems[index] = {**finished.pop(documents.identity(record), {}), **record}
        if finished:
            raise InputError(
                f"{path} cannot be resumed: {len(finished)} of its results are for problems that this "
                f"run lacks; give the same problems and flags"
            )

    def waiting(self) -> list[int]:
        """The problems to run. Those that failed before come last, since they may end the run again."""
        unfinished = [
            index for index, record in enumerate(self.problems) if not record.get("candidates")
        ]
        return sorted(unfinished, key=lambda index: "candidates" in self.problems[index])

    def measure(self, index: int) -> None:
        """Search one problem. Its failure is recorded, and raises only if the device is lost."""
        entry = self.entries[index]
        problem, lost = entry.problem, None
        record = {
            **entry.record,
            "title": str(problem),
            "command": flags.command(entry.fields, self.options),
            "flops": problem.flops,
            "bytes": sum(layout.nbytes for layout in problem.layouts),
            "candidates": [],
            "find": None,
            "search_seconds": 0.0,
            "saved": False,
            "failure": None,
        }
        try:
            record |= self._search(problem)
        except (cydnn.Error, MemoryError) as error:
            record["failure"] = str(error) or "out of host memory"
        try:
            cydnn.synchronize(self.handle.device)
        except cydnn.CudaError as error:
            lost = DeviceLost(f"CUDA failed during {problem}: {error}")
            causes = "; then ".join(dict.fromkeys(filter(None, (record["failure"], str(error)))))
            record |= {"candidates": [], "find": None, "failure": causes}
        self.problems[index] = record
        if lost:
            raise lost

    def _search(self, problem: Any) -> Record:
        results = problem.search(self.handle, **self.options)
        found = None
        if self.find and not results.saved:
            terms = {name: self.options[name] for name in ("workspace_limit", "deterministic")}
            found = problem._found(self.handle, **terms)
        return {
            "candidates": [row._record() for row in results],
            "find": next((index for index, row in enumerate(results) if row.choice == found), None),
            "search_seconds": results.seconds,
            "saved": results.saved,
        }

    def measure_ceilings(self) -> None:
        """The rate of a large copy, and for each type, of a large 1x1 convolution: a matrix product."""
        side = 256 if self.environment["reference_device"] else 4096
        rates = {}
        with self.handle._on_private_stream() as (stream, _):
            seconds = partial(_best_time, Stopwatch(stream))
            source, target = (empty(32 * side * side, "uint8", stream=stream).fill(1) for _ in range(2))
            copy_rate = 2 * source.nbytes / seconds(partial(copies.copy, target, source, stream))
            for dtype in _types(self.problems):
                try:
                    shapes = (side // 256, side, 32, 32), (side, side, 1, 1)
                    product = ConvolutionProblem.of(
                        *shapes, dtype, "NCHW" if dtype == "float64" else "NHWC"
                    )
                    scratch = Scratch(product, stream, check=False)
                    work = partial(product.plan(self.handle), *scratch.inputs, scratch.output)
                    rates[dtype] = product.flops / seconds(work)
                except (*REFUSALS, cydnn.ArgumentError):
                    continue  # the type has no such convolution, and so no ceiling
        self.environment["ceilings"] = {"bytes_per_second": copy_rate, "flops_per_second": rates}


def _types(problems: Iterable[Record]) -> list[str]:
    return sorted({record["dtype"] for record in problems})


def _best_time(watch: Stopwatch, work: Work) -> float:
    work()
    # In a graph, a copy may go to an engine that is slower than the memory.
    replays = watch.record(work), Replay(watch, work, 1, None)
    return min(replay.seconds() for replay in replays for _ in range(3))
