"""Adds results that lie in the workspace to an output."""

from __future__ import annotations

from collections.abc import Sequence

from cydnn._calls.runners import Place, Runner, Steps
from cydnn._kernels import packing
from cydnn._kernels.launcher import KernelRunner, Program
from cydnn._kernels.remapping import Remap
from cydnn.runtime.arguments import real_type
from cydnn.runtime.layouts import Layout
from cydnn.tuning.ways import Way


def summing(total: Layout, count: int, step: int) -> Program:
    """The program of (parts, total) and beta. Adding piece by piece would round half types often."""
    parts = Layout(total.dtype, (count, *total.shape), (step, *total.strides))

    def in_numpy(addresses: Sequence[int], numbers: Sequence[float]) -> None:
        sums, result = parts.at(addresses[0]).astype(float).sum(axis=0), total.at(addresses[1])
        result[...] = sums + numbers[0] * result.astype(float) if numbers[0] else sums

    settings = {"V": 1, "Element": total.dtype}
    source = packing.source(
        "summing.cu", real_type(total.dtype), packing.needs_wide_index(total.size), settings
    )
    grids = [packing.blocks(total.size, packing.THREADS)]
    return Program(source, packing.struct((total.size, count, step)), grids, in_numpy)


def with_beta(way: Way, output: Layout, beta: float, device: int) -> Way:
    """A way that overwrites the last of its three operands, made to add to `beta` times that."""

    def build() -> Runner:
        steps, old = Steps(), Place(2, 0)
        new = steps.temporary(output.nbytes)
        steps.add(way.build(), Place(0, 0), Place(1, 0), new)
        packed = Layout.packed(output.dtype, output.shape)
        adding = KernelRunner(summing(packed, 1, 0), device, 2, [beta])
        if output.dense:  # both are in one order, whichever that is
            steps.add(adding, new, old)
            return steps
        remap = Remap.of(output, packed, {})
        packed_new, packed_old = steps.temporary(packed.nbytes), steps.temporary(packed.nbytes)
        gathering = KernelRunner(remap.gathering(), device, 2)
        steps.add(gathering, new, packed_new)
        steps.add(gathering, old, packed_old)
        steps.add(adding, packed_new, packed_old)
        steps.add(KernelRunner(remap.scattering(), device, 2), packed_old, old)
        return steps

    return way._replace(build=build)
