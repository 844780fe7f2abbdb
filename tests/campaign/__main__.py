"""Compare cydnn with PyTorch in float64, on seeded random problems."""

import argparse
import json
import math
import os
import sys
from contextlib import suppress

from campaign import workers
from campaign.families import FAMILIES
from campaign.reports import Report, Task


def device(text):
    return text if text == "cpu" else int(text)


def problem(text):
    family, seed, index = text.split(":")
    if family not in FAMILIES:
        raise ValueError(family)
    return family, int(seed), int(index)


def main():
    parser = argparse.ArgumentParser("python -m campaign", description=__doc__)
    add = parser.add_argument
    add("--device", type=device, default=0, help="a GPU's number (0), or cpu")
    add("--seconds", type=float, default=180, help="begin no way after this time (180)")
    add("--cases", type=int, default=math.inf, help="stop after this many cases")
    add("--seed", type=int, default=0)
    add("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="worker processes")
    add("--nonfinite", action="store_true", help="plant NaN and infinity in some plain convolutions")
    add("--only", type=problem, nargs="+", metavar="FAMILY:SEED:INDEX", help="run these problems")
    add("--json", type=argparse.FileType("w"), metavar="FILE", help="write the whole report here")
    options = parser.parse_args()

    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    report = Report(options.device)
    with suppress(KeyboardInterrupt):
        if options.only:
            tasks = (Task(*named, options.nonfinite) for named in options.only)
            workers.run(tasks, report, options.jobs)
        else:
            tasks = workers.next_tasks(report, options.family, options.seed, options.nonfinite)
            workers.run(tasks, report, options.jobs, options.seconds, options.cases)
    print(report)
    if options.json:
        with options.json as file:
            json.dump(report.as_json(), file, indent=1)
    return 1 if report.failures or not report.cases else 0


if __name__ == "__main__":
    sys.exit(main())
