"""Puts back what a trial run changes in a model and in the process."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def generators_kept(model: nn.Module) -> Iterator[None]:
    """Those of PyTorch, NumPy and Python."""
    gpus = {x.get_device() for x in chain(model.parameters(), model.buffers()) if x.is_cuda}
    if torch.cuda.is_initialized():
        gpus.add(torch.cuda.current_device())
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(sorted(gpus)):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


class _Values:
    """A buffer's memory, and a copy of what it holds."""

    def __init__(self, buffer: Tensor) -> None:
        self.buffer, self.data, self.copy = buffer, buffer.data, buffer.detach().clone()

    def restore(self) -> bool:
        """Whether they had changed. Those of a sparse buffer are not compared."""
        if self.data.layout != torch.strided:
            self.buffer.data = self.copy
            return False
        is_changed = not torch.equal(self.buffer, self.copy)
        if not torch.equal(self.data, self.copy):
            self.data.copy_(self.copy)
        self.buffer.data = self.data
        return is_changed


class _Attributes:
    """Which objects a module holds."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.buffers = module, dict(module._buffers.items())
        tables: list[Any] = []
        if not isinstance(module, torch.jit.ScriptModule):  # whose tables are not Python's
            tables += [vars(module), module._parameters, module._modules]
            tables += [module._buffers, module._non_persistent_buffers_set]
        self.tables = [(table, table.copy()) for table in tables]

    def restore(self, changed: set[int]) -> None:
        """If it has other buffers now, or one whose id is in `changed`."""
        before, now = [*map(id, self.buffers.values())], [*map(id, self.module._buffers.values())]
        if now == before and changed.isdisjoint(before):
            return
        for table, entries in self.tables:
            table.clear()
            table.update(entries)
        for name, buffer in self.buffers.items():
            self.module._buffers[name] = buffer


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """A module whose buffers changed gets all its attributes back, since they may describe those."""
    attributes = [_Attributes(module) for module in model.modules()]
    values = [_Values(buffer) for buffer in model.buffers()]
    try:
        yield
    finally:
        changed = {id(each.buffer) for each in values if each.restore()}
        for each in attributes:
            each.restore(changed)
