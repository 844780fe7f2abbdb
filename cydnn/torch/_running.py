"""Runs a pass of `functional` on tensors, with PyTorch's memory, stream and switches."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cydnn._calls.operands import operands
from cydnn.descriptors.handle import Handle
from cydnn.functional._internal import Pass, Slot, check_float
from cydnn.runtime import devices
from cydnn.runtime.arrays import DeviceArray, array_at
from cydnn.runtime.errors import ArgumentError, Error
from cydnn.runtime.layouts import Ints, Layout
from cydnn.runtime.workspace import Workspace
from cydnn.tuning.choices import Choice, choice_from
from cydnn.tuning.plan import Routine

# Who runs a direction: PyTorch, or cydnn by its best known way. Any other word is a choice as JSON,
# since an operator's argument cannot be an object.
TORCH, BEST = "torch", "cydnn"
_MAX_STEPS = 4096
_BYTE = np.dtype(np.uint8)


def way_of(choice: Choice) -> str:
    return json.dumps(choice._record())


def is_deterministic() -> bool:
    return bool(torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic())


def allows_tf32() -> bool:
    """For convolutions. Where PyTorch has the newer switch, reading the older one may raise."""
    if hasattr(torch._C, "_get_fp32_precision_getter"):
        return bool(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")
    return bool(torch.backends.cudnn.allow_tf32)


class Context:
    """A device's one handle. Autograd's threads share it, and so find the plans that others made."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = torch.device("cpu") if ordinal == devices.CPU else torch.device("cuda", ordinal)
        self.handle = Handle(devices.public(ordinal), workspace=Workspace(allocator=self._lend))
        self.lock = threading.RLock()  # from setting the stream to the end of the call
        self.stream = 0
        self.lent: list[Tensor] = []

    def _lend(self, nbytes: int) -> DeviceArray:
        """A view that owns nothing, so that neither the handle nor a capture keeps the memory."""
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        self.lent.append(buffer)
        return array_at(buffer.data_ptr(), Layout(_BYTE, (nbytes,), (1,)), self.ordinal)

    def call(self, step: Step, tensors: list[Tensor]) -> None:
        handle = self.handle
        with self.lock:
            if self.ordinal != devices.CPU:
                stream = torch._C._cuda_getCurrentRawStream(self.ordinal)
                if stream != self.stream:
                    handle.stream = torch.cuda.current_stream(self.ordinal)
                    self.stream = stream
            deterministic = step.is_always_deterministic or is_deterministic()
            try:
                step.routine(handle, *tensors, choice=step.choice, deterministic=deterministic)
            finally:
                if self.lent:  # PyTorch gives it out again only to later work on this stream
                    handle.workspace.release()
                    self.lent.clear()


_contexts: dict[int, Context] = {}
os.register_at_fork(after_in_child=_contexts.clear)


def context_of(tensor: Tensor) -> Context:
    if tensor.is_cuda:
        ordinal = tensor.get_device()
    elif tensor.is_cpu and _is_reference_chosen():
        ordinal = devices.CPU
    else:
        raise ArgumentError(
            f"the tensor is on the device {tensor.device}; move it to an NVIDIA GPU, or for CPU "
            f"tensors choose the slow reference device with cydnn.set_device('cpu')"
        )
    return _contexts.get(ordinal) or _contexts.setdefault(ordinal, Context(ordinal))


def _is_reference_chosen() -> bool:
    try:
        return devices.resolve(None) == devices.CPU
    except Error:  # the default is a GPU, and there is none
        return False


def _in_memory(tensor: Tensor | None) -> Tensor | None:
    """PyTorch keeps some negations, and some gradients that are all zeros, as a mere flag."""
    if tensor is not None and (tensor.is_neg() or tensor._is_zerotensor()):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return tensor


class Step(NamedTuple):
    """A pass, for tensors of known layouts."""

    routine: Routine
    choice: Choice | None
    is_always_deterministic: bool
    copies: list[tuple[int, Ints]]  # the positions of the inputs that need other strides
    results: list[tuple[Ints, Ints, torch.dtype]]


class Kernel:
    """A function of tensors that runs the pass `describe(*layouts, *settings)`, and gives its results.

    `names` are those of the tensors, in the order of the problem's inputs. Those that are None are
    left out of it. The settings must be immutable.
    """

    def __init__(
        self, name: str, names: str, describe: Callable[..., Pass], deterministic: bool = False
    ) -> None:
        self.name, self.names, self.describe = name, tuple(names.split()), describe
        self.deterministic = deterministic
        self.steps = lru_cache(_MAX_STEPS)(self._step)

    def _step(self, snapshots: tuple[Any, ...], way: str, settings: tuple[Hashable, ...]) -> Step:
        layouts = [snapshot and snapshot.layout for snapshot in snapshots]
        given = [pair for pair in zip(self.names, layouts, strict=True) if pair[1] is not None]
        try:
            check_float(*given[0])
            problem, inputs, results = self.describe(*layouts, *settings)
            slots = [Slot(*pair, wanted) for pair, wanted in zip(given, inputs, strict=True)]
        except Error as error:
            raise error._within(self.name) from None
        return Step(
            Routine(self.name, problem, [*inputs, *results]),
            None if way == BEST else choice_from(json.loads(way)),
            self.deterministic,
            [(at, inputs[at].strides) for at, slot in enumerate(slots) if not slot.fits],
            [(each.shape, each.strides, getattr(torch, each.dtype.name)) for each in results],
        )

    def __call__(
        self, tensors: tuple[Tensor | None, ...], way: str, *settings: Hashable
    ) -> list[Tensor]:
        context = context_of(tensors[0])
        try:
            found = operands(self.name, context.handle, self.names, *tensors)
        except Error:
            tensors = tuple(map(_in_memory, tensors))
            found = operands(self.name, context.handle, self.names, *tensors)
        step = self.steps(found[1:], way, settings)
        inputs = [tensor for tensor in tensors if tensor is not None]
        for at, strides in step.copies:
            inputs[at] = inputs[at].new_empty_strided(inputs[at].shape, strides).copy_(inputs[at])
        device = context.device
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in step.results
        ]
        context.call(step, inputs + results)
        return results
