"""Runs the main jobs of an installed cydnn, on the reference device. `.ci/try-install` calls this.

It writes to the current folder, and needs neither pytest nor anything else of the tests.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import cydnn

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE = Path(cydnn.__file__).parent


def output_of(program, *arguments):
    command = [Path(sys.executable).with_name(program), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def files():
    assert not PACKAGE.is_relative_to(CHECKOUT)
    listed = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT / "cydnn", text=True)
    names = [name.replace(".pyx", ".pyi") for name in listed.splitlines() if not name.endswith(".pxd")]
    names += [module.parent / f"{module.name.split('.')[0]}.pyi" for module in PACKAGE.rglob("*.so")]
    missing = [name for name in names if not (PACKAGE / name).exists()]
    assert not missing, missing


def info():
    assert cydnn.__version__ in output_of("cydnn", "info")


def bench():
    assert "Winner" in output_of("cydnn", "bench", "--json", "run.json", "--html", "run.html")
    assert json.loads(Path("run.json").read_text())["problems"][0]["candidates"]
    assert "<style>" in Path("run.html").read_text()
    assert "94 calls" in output_of("cydnn", "bench", "--list", "deepbench")


def kernel():
    """A `Kernel` is compiled by NVRTC even for the reference device, with a header of ours."""
    source = "__global__ void twice(float* x) { x[threadIdx.x] *= 2; }"
    twice = cydnn.ops.Kernel(source, "twice", reference=lambda x: np.multiply(x, 2, out=x))
    x = cydnn.to_device(np.arange(3), "float32")
    twice(1, 3, x)
    assert x.to_host().tolist() == [0, 2, 4]
    assert any(path.is_file() for path in Path("kernels").rglob("*"))


def port():
    assert "cublasSetStream" in output_of("cydnn", "port", CHECKOUT / "docs/examples/train.cu")


def replay():
    script = output_of("cydnn", "replay", CHECKOUT / "tests/cli/logs/legacy.log.gz")
    assert "cudnnConvolutionBackwardFilter(" in script
    Path("replayed.py").write_text(script)
    output_of("python", "replayed.py")


def compat():
    from cydnn.compat import cupyx_cudnn as cudnn

    x, w = (cydnn.to_device(np.ones((2, 3, size, size)), "float32") for size in (8, 3))
    y = cydnn.empty((2, 2, 6, 6))
    cudnn.convolution_forward(
        x, w, None, y, (0, 0), (1, 1), (1, 1), 1, auto_tune=False, tensor_core="auto"
    )
    assert (y.to_host() == 27).all()


if __name__ == "__main__":
    os.environ.update(CYDNN_DEVICE="cpu", CYDNN_KERNEL_CACHE=str(Path("kernels").resolve()))
    for job in files, info, bench, kernel, port, replay, compat:
        job()
        print(f"{job.__name__}: ok")
