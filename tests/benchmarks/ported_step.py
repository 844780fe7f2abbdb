"""A training step of docs/examples/train.cu, of its port, and of the port with `capi.use_plans()`.

Each program runs 2,000 steps in a process of its own, and times the second half with events. They take
turns, and figures are medians of 5 runs. A batch of 4 waits for the host, and one of 256 for the GPU.
"""

import tempfile

from harness import heading, medians, report

from support import training

STEPS, ROUNDS = 2000, 5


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
        for batch in 4, 64, 256:
            compare(program, batch)
