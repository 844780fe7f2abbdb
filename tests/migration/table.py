"""Reads operations.tsv, the table of other systems' operations. Its columns are

- `system`, `operation`, `family`: what is to be replaced.
- `cases`: settings, as in `nd=(1, 2), mode=('max', 'average')`. Every form runs for each combination.
  ` ;; ` begins another set.
- `cydnn`: forms, with ` ;; ` between them; or the word `plumbing`. A form is an expression, or
  `statements -> the expression that is checked`.
- `numpy`: for each form, statements and then the expected value. It may read the form's as `got`.
- `note`: a remark for the reader. What cydnn lacks comes after "Not yet:". A row that says
  "Needs a GPU." is not run on the reference device, and one that says "Needs two GPUs." only with two.
  One whose code uses nothing of cydnn says "Outside cydnn."
"""

import csv
from itertools import product
from pathlib import Path
from typing import NamedTuple

FORMS, CHECKED = " ;; ", " -> "


class Row(NamedTuple):
    system: str
    operation: str
    family: str
    cases: str
    cydnn: str
    numpy: str
    note: str

    @property
    def forms(self):
        """Each form's code, with its definition."""
        if self.cydnn == "plumbing":
            return []
        return list(zip(self.cydnn.split(FORMS), self.numpy.split(FORMS), strict=True))

    @property
    def gpus(self):
        """How many GPUs the code needs."""
        return 2 if "Needs two GPUs." in self.note else int("Needs a GPU." in self.note)

    @property
    def settings(self):
        """Each combination of the cases."""
        sets = [eval(f"dict({cases})") for cases in self.cases.split(FORMS)]
        return [dict(zip(s, values, strict=True)) for s in sets for values in product(*s.values())]


with Path(__file__).with_name("operations.tsv").open(encoding="utf-8") as file:
    ROWS = [
        Row(**row) for row in csv.DictReader(file, restval="", delimiter="\t", quoting=csv.QUOTE_NONE)
    ]
