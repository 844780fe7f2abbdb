import re
import textwrap
from collections import defaultdict
from importlib import metadata

import pytest

import cydnn
from cydnn.runtime import libraries, remedies
from support import python


def test_info_gives_versions_and_the_path_of_each_library():
    result = python("-m", "cydnn", "info")
    assert result.returncode == 0
    assert libraries.version_text(cydnn.cudnn_version()) in result.stdout
    assert "/libcudnn_ops.so" in result.stdout
    assert "\ncuBLAS " in result.stdout and "/libcublas.so" in result.stdout
    assert ("GPU 0" if cydnn.device_count() else "CYDNN_DEVICE=cpu") in result.stdout


def test_info_says_how_to_install_what_is_missing():
    code = """if True:
        import sys, cuda.pathfinder, cydnn.cli
        def missing(name):
            raise cuda.pathfinder.DynamicLibNotFoundError(f"no lib{name}")
        cuda.pathfinder.load_nvidia_dynamic_lib = missing
        sys.exit(cydnn.cli.main(["info"]))
    """
    result = python("-c", code)
    assert (result.returncode, result.stderr) == (1, "")
    assert "cuDNN 9 could not be loaded" in result.stdout
    assert "pip install '.[cu13]'" in result.stdout


def info_after(code):
    """The status, and each line of the report by its title."""
    script = f"import sys, cydnn.cli\nfrom support import old_machines\n{textwrap.dedent(code)}\n"
    result = python("-c", script + "sys.exit(cydnn.cli.main(['info']))")
    assert result.stderr == ""
    lines = defaultdict(str)
    for line in result.stdout.splitlines():
        lines[line[:16].strip()] += line[17:]
    return result.returncode, lines


def test_info_tries_a_descriptor_a_kernel_and_a_timed_call():
    status, lines = info_after("")
    assert (status, lines["a descriptor"]) == (0, "works")
    assert lines["a kernel"].startswith("compiles")
    assert re.search(r"took \d+\.\d+ ms", lines["a timed call"])


def test_an_old_driver_with_a_virtual_gpu_works_and_is_described():
    status, lines = info_after("""
        from cydnn.runtime import compiler, libraries
        libraries.cudnn_cuda, libraries.check_cublas = lambda: 12, lambda library: None
        compiler.version = lambda: (12, 1)
        old_machines.install(12040, MEMORY_POOLS_SUPPORTED=0)
    """)
    assert status == 0
    assert lines["a kernel"].endswith("runs on GPU 0")
    assert "took 1.50 ms on GPU 0" in lines["a timed call"]
    assert "older than 570" in lines[""] and "no memory pools" in lines[""]


NEWEST = """
from cydnn.runtime import compiler, libraries
libraries.cudnn_version, libraries.cudnn_cuda = lambda: 92900, lambda: 13
compiler.version, compiler.targets = lambda: (13, 0), lambda: (75, 90)
"""


FAULTS = {
    "cuda.core": (
        "sys.modules['cuda.core'] = sys.modules['cuda.core.utils'] = None",
        {"a kernel": remedies.CUDA_CORE},
    ),
    "NumPy and cuDNN 9.0": (
        NEWEST + "import numpy; numpy.__version__, libraries.cudnn_version = '2.1.0', lambda: 90000",
        {"a timed call": remedies.NUMPY, "cuDNN": "pip install 'nvidia-cudnn-cu13>=9.1'"},
    ),
    "a driver for CUDA 12": (
        NEWEST + "old_machines.install(12040)",
        {"cuDNN": remedies.CUDA_12, "NVRTC": remedies.NVRTC_12},
    ),
    "a V100": (
        NEWEST + "old_machines.install(13000, (7, 0))",
        {"cuDNN": remedies.VOLTA, "NVRTC": remedies.NVRTC_12},
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_with_the_command_that_mends_it(fault):
    code, commands = FAULTS[fault]
    status, lines = info_after(code)
    assert status == 1
    for title, command in commands.items():
        assert "FAILED" in lines[title] and lines[title].endswith(command)


def test_a_library_that_has_left_pytorchs_pin_is_named(tmp_path):
    folder = tmp_path / "torch-2.4.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(
        "Name: torch\nVersion: 2.4.0\n"
        'Requires-Dist: cuda-pathfinder (==1.0.0) ; platform_system == "Linux"\n'
        f"Requires-Dist: cuda-core=={metadata.version('cuda-core')}\n"
        "Requires-Dist: cuda-bindings==12.*\n"
    )
    status, lines = info_after(f"sys.path.insert(0, {str(tmp_path)!r})")
    assert (status, lines["PyTorch"]) == (0, "2.4.0")
    assert "run: pip install cuda-pathfinder==1.0.0" in lines[""]
    assert "cuda-core==" not in lines[""] and "cuda-bindings==" not in lines[""]
