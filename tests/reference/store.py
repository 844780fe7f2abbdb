"""Writes stored/ anew from the installed PyTorch. Run: python tests/reference/store.py"""

import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).resolve().parent


def main():
    sys.path.insert(0, str(HERE.parent))
    from reference import stored

    if not stored.torch:
        sys.exit("PyTorch is not installed")
    stored.made = {}
    # Workers would keep their records to themselves, and test_stored.py reads what is being replaced.
    if pytest.main([str(HERE), "-q", "-n0", f"--ignore={HERE / 'test_stored.py'}"]):
        sys.exit("the tests did not pass, so nothing was stored")
    for file, records in stored.made.items():
        np.savez_compressed(stored.FOLDER / file, **records)
    for path in stored.FOLDER.glob("*.npz"):
        if path.stem not in stored.made:
            path.unlink()
    (stored.FOLDER / "version.txt").write_text(f"PyTorch {stored.torch.__version__}\n")


if __name__ == "__main__":
    main()
