"""The time from a bare interpreter to the import, the first descriptor and the first result.

`import cydnn` loads nothing, `cydnn.capi` loads the classes, and the first descriptor loads cuDNN.
"""

import statistics
import sys

from harness import heading, report

from support import run_script

RUNS = 5
STEPS = {
    "import numpy": "import numpy",
    "import cydnn": "import cydnn",
    "import cydnn.capi, which loads all classes": "import cydnn.capi",
    "first descriptor": "import cydnn; cydnn.TensorDescriptor((1, 8, 8, 8))",
    "first result": (
        "import cydnn; x, y = cydnn.TensorDescriptor((1, 8, 8, 8)), cydnn.empty((1, 8, 8, 8)); "
        "w = cydnn.FilterDescriptor((8, 8, 1, 1)); "
        "cydnn.ConvolutionDescriptor().forward(cydnn.Handle(), x, x.zeros(), w, w.zeros(), x, y); "
        "y.to_host()"
    ),
}


def seconds(code):
    timed = f"import time; began = time.perf_counter(); {code}; print(time.perf_counter() - began)"
    return float(run_script(timed, PYTHONDONTWRITEBYTECODE=""))


def main():
    heading(f"Medians of {RUNS} processes")
    times = {
        name: statistics.median(seconds(code) for _ in range(RUNS)) for name, code in STEPS.items()
    }
    for name, value in times.items():
        report(name, 1000 * value, unit="ms")
    report("import cydnn over import numpy", times["import cydnn"] / times["import numpy"])


if __name__ == "__main__":
    sys.exit(main())
