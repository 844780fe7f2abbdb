"""A training step of docs/examples/train.cu, of its port, and of the port with `capi.use_plans()`.

Each program runs 600 steps in a process of its own, and times the second half with events. They take
turns, and figures are medians of 3 runs. The program's own batch is 64. At small batches the port waits
for its host, so all that Python and the checks add shows in the step.
"""

import tempfile

from harness import heading, medians, report

from support import training

STEPS, ROUNDS = 600, 3


def compare(program, batch):
    times = medians(
        {
            "C": lambda: training.seconds_in(training.run_c(program, STEPS, batch)),
            "port": lambda: training.seconds_in(training.run_port(0, STEPS, batch)),
            "plans": lambda: training.seconds_in(training.run_port(0, STEPS, batch, "--plans")),
        },
        ROUNDS,
    )
    report(f"batch {batch}: C", 1e6 * times["C"], unit="µs")
    report(f"batch {batch}: the port, over C", times["port"] / times["C"])
    report(f"batch {batch}: the port with plans, over C", times["plans"] / times["C"])


if __name__ == "__main__":
    heading("A step of a ported program")
    with tempfile.TemporaryDirectory() as folder:
        program = training.build(folder)
        for batch in 64, 256, 4:
            compare(program, batch)
