"""Runs a benchmark's problems, and measures the ceilings of its roofline."""

from __future__ import annotations

import platform
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import cydnn
from cydnn.cli import documents, flags, own_choices
from cydnn.cli.info import cuda_text
from cydnn.cli.kinds import KINDS
from cydnn.cli.results import Ceilings, Environment, Result, Run, Variants
from cydnn.cli.values import InputError
from cydnn.cli.workload import Entry
from cydnn.runtime import copies, devices, driver, libraries
from cydnn.runtime.arrays import empty
from cydnn.tuning.gemm import NARROW, GemmProblem
from cydnn.tuning.saved import Options
from cydnn.tuning.scratch import Scratch
from cydnn.tuning.timing import Replay, Stopwatch, Work
from cydnn.tuning.ways import REFUSALS


class DeviceLost(cydnn.Error):
    """CUDA has failed in a way that only a new process mends."""


class Runner:
    """Runs `entries` on a handle. Its `run` is whole at every moment."""

    def __init__(
        self,
        handle: cydnn.Handle,
        entries: list[Entry],
        options: Options,
        find: bool,
        variants: Variants | None = None,
    ) -> None:
        self.handle, self.entries, self.options, self.find = handle, entries, options, find
        on_gpu = handle.device != "cpu"
        self.environment = Environment(
            gpu=devices.properties(handle.stream._ordinal).name,
            cudnn=libraries.version_text(cydnn.cudnn_version()),
            cuda_driver=cuda_text(driver.call(None, "cuDriverGetVersion")) if on_gpu else None,
            cydnn=cydnn.__version__,
            python=platform.python_version(),
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            reference_device=not on_gpu,
            options=options,
        )
        self.results = [Result.of(entry) for entry in entries]
        self.run = Run(self.results, self.environment, variants=variants)

    def resume(self, path: str) -> None:
        """Take over the results of an earlier run of the same problems."""
        earlier = documents.load(path)
        for name in ("gpu", "cudnn", "options"):
            then, now = getattr(earlier.environment, name, None), getattr(self.environment, name)
            if then != now:
                raise InputError(f"{path} cannot be resumed: it has {name} {then}, and this run {now}")
        finished = earlier.finished()
        for index, (result, entry) in enumerate(zip(self.results, self.entries, strict=True)):
            kept = finished.pop(result.identity(), result)
            if not own_choices.are_kept(kept, entry):  # the program has changed since
                kept = result
            self.results[index] = replace(kept, name=result.name, count=result.count)
        if finished:
            raise InputError(
                f"{path} cannot be resumed: {len(finished)} of its results are for problems that this "
                f"run lacks; give the same problems and flags"
            )

    def waiting(self) -> list[int]:
        """The problems to run. Those that failed before come last, since they may end the run again."""
        unfinished = [index for index, result in enumerate(self.results) if not result.winner]
        return sorted(unfinished, key=lambda index: self.results[index].was_run)

    def measure(self, index: int) -> None:
        """Search one problem. Its failure is recorded, and raises only if the device is lost."""
        entry = self.entries[index]
        problem = entry.problem
        begun = replace(
            Result.of(entry),
            was_run=True,
            title=str(problem),
            command=flags.command(KINDS[entry.kind], entry.fields, self.options),
            flops=problem.flops,
            bytes=sum(layout.nbytes for layout in problem.layouts),
        )
        try:
            result = self._searched(problem, begun)
            if entry.chosen:
                result = own_choices.added(self.handle, entry, result, self.options)
        except (cydnn.Error, MemoryError) as error:
            result = replace(begun, failure=str(error) or "out of host memory")
        try:
            cydnn.synchronize(self.handle.device)
        except cydnn.CudaError as error:
            causes = dict.fromkeys(filter(None, (result.failure, str(error))))
            self.results[index] = replace(begun, failure="; then ".join(causes))
            raise DeviceLost(f"CUDA failed during {problem}: {error}") from None
        self.results[index] = result

    def _searched(self, problem: cydnn.Problem, begun: Result) -> Result:
        rows, found = problem.search(self.handle, **self.options._asdict()), None
        if self.find and not rows.saved:
            limit, deterministic = self.options.workspace_limit, self.options.deterministic
            found = problem._found(self.handle, workspace_limit=limit, deterministic=deterministic)
        find = next((index for index, row in enumerate(rows) if row.choice == found), None)
        return replace(
            begun, candidates=list(rows), find=find, search_seconds=rows.seconds, saved=rows.saved
        )

    def measure_ceilings(self) -> None:
        """The rate of a large copy, and for each type, of a large matrix product."""
        side = 256 if self.environment.reference_device else 4096
        dtypes = {str(result.fields.get("dtype")) for result in self.results if result.flops}
        rates = {}
        with self.handle._on_private_stream() as (stream, _):
            seconds = partial(_best_time, Stopwatch(stream))
            source, target = (empty(32 * side * side, "uint8", stream=stream).fill(1) for _ in range(2))
            copy_rate = 2 * source.nbytes / seconds(partial(copies.copy, target, source, stream))
            for dtype in sorted(dtypes):
                try:
                    product = _large_product(side, dtype)
                    scratch = Scratch(product, stream, check=False)
                    work = partial(product.plan(self.handle), *scratch.inputs, scratch.output)
                    rates[dtype] = product.flops / seconds(work)
                except (*REFUSALS, cydnn.ArgumentError, cydnn.ArgumentTypeError):
                    continue  # the type has no such product, and so no ceiling
        self.environment.ceilings = Ceilings(copy_rate, rates)


def _large_product(side: int, dtype: str) -> cydnn.Problem:
    """A 1x1 convolution, or for the types that have few of those, a GEMM."""
    if dtype in NARROW:
        second = dtype.replace("e5m2", "e4m3fn")
        return GemmProblem.of(4 * side, side, side, dtype, transpose="NT", b_dtype=second)
    shapes = (side // 256, side, 32, 32), (side, side, 1, 1)
    return KINDS["convolution"].of(*shapes, dtype, "NCHW" if dtype == "float64" else "NHWC")


def _best_time(watch: Stopwatch, work: Work) -> float:
    work()
    # In a graph, a copy may go to an engine that is slower than the memory.
    replays = watch.record(work), Replay(watch, work, 1, None)
    return min(replay.seconds() for replay in replays for _ in range(3))
