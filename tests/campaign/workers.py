"""Deals problems to worker processes, and replaces those that die."""

import math
import multiprocessing
import time
from collections import Counter
from multiprocessing.connection import wait

from campaign.families import FAMILIES
from campaign.reports import Outcome, Task

PATIENCE = 120  # seconds of silence, after which a worker counts as hung
WORKSPACE_LIMIT = 1 << 30


def serve(connection, device, deadline):
    """A worker's life. It sends (whether the problem is finished, its outcome so far)."""
    import torch  # the dealer needs neither, and starts sooner without them

    import cydnn
    from campaign.trials import Trial

    torch.set_num_threads(1)
    cydnn.set_device(device)
    cydnn.use_cache(None)
    handle = cydnn.Handle()
    handle.workspace = cydnn.Workspace(WORKSPACE_LIMIT)
    while True:
        trial = Trial(
            connection.recv(), handle, deadline, lambda sofar: connection.send((False, sofar))
        )
        connection.send((True, trial.run()))


class Worker:
    def __init__(self, target, device, deadline):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=target, args=(theirs, device, deadline), daemon=True)
        self.process.start()
        theirs.close()
        self.has_spoken = False

    def fileno(self):
        return self.connection.fileno()

    def give(self, task):
        self.outcome, self.heard = Outcome(task, way="starting"), time.monotonic()
        self.connection.send(task)

    def has_ended(self, has_message):
        """Take any message, and tell whether the problem is over."""
        if not has_message:
            if time.monotonic() - self.heard > PATIENCE:
                self.give_up(f"the worker was silent for {PATIENCE} s")
            return self.outcome.device_lost
        try:
            finished, self.outcome = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            self.give_up(f"the worker died with exit code {self.process.exitcode}")
            return True
        self.heard, self.has_spoken = time.monotonic(), True
        return finished

    def give_up(self, cause):
        self.outcome.failures.append((self.outcome.way, cause))
        self.outcome.device_lost = True


def next_tasks(report, families, seed, nonfinite):
    """Endless tasks, each of the family that is furthest behind its share of the cases."""
    dealt = Counter()

    def progress(family):
        totals = report.families[family]
        cases_each = max(totals.cases / max(totals.drawn, 1), 0.25) if totals.drawn else 1
        return dealt[family] * cases_each / FAMILIES[family].share

    while True:
        family = min(families, key=progress)
        yield Task(family, seed, dealt[family], nonfinite)
        dealt[family] += 1


def run(tasks, report, jobs, seconds=math.inf, cases=math.inf, target=serve):
    """Add to the report until the tasks, the seconds or the cases are done.

    It waits for the ways that have begun, since one of them may have hung.
    """
    began = time.monotonic()
    deadline = began + seconds
    workers, busy = [], []

    def employ(worker=None):
        wanted = time.monotonic() < deadline and report.cases < cases
        if wanted and (task := next(tasks, None)):
            if worker is None:
                worker = Worker(target, report.device, deadline)
                workers.append(worker)
            worker.give(task)
            busy.append(worker)

    try:
        for _ in range(jobs):
            employ()
        while busy:
            ready = wait(busy, timeout=0.2)
            for worker in [worker for worker in busy if worker.has_ended(worker in ready)]:
                busy.remove(worker)
                report.add(worker.outcome)
                if worker.outcome.device_lost:
                    worker.process.kill()
                    if worker.has_spoken:  # else its successor would not start either
                        employ()
                else:
                    employ(worker)
    finally:
        for worker in busy:
            report.add(worker.outcome)
        report.cut_short, report.seconds = len(busy), time.monotonic() - began
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
    return report
