"""Drivers and GPUs that are older or poorer than today's, each as a fake in a process of its own."""

import ast
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

import cydnn
from cydnn.runtime import compiler, old_drivers, remedies
from support import ROOT, old_machines, run_script

# The fake has the place of the driver only where no real one can be loaded before it.
without_a_driver = pytest.mark.skipif(bool(cydnn.device_count()), reason="needs a machine with no GPU")


def on(machine, code, **environment):
    start = "import numpy as np, pytest, cydnn\nfrom cydnn.runtime import driver, libraries\n"
    start += f"from support import fake_driver as fake, old_machines\nold_machines.install({machine})\n"
    return run_script(start + textwrap.dedent(code), **environment)


@without_a_driver
def test_the_bindings_call_no_form_after_cuda_12_0_but_those_that_we_replace():
    sources = [path for suffix in ("py", "pyx") for path in (ROOT / "cydnn").rglob(f"*.{suffix}")]
    used = {name for path in sources for name in re.findall(r'"(cu[A-Z][a-z]\w+)"', path.read_text())}
    late = run_script(f"""
        import inspect
        from support import old_machines
        old_machines.under_the_bindings()
        from cuda.bindings import driver
        driver.cuInit(0)
        for name in {used}:
            if max(old_machines.forms.get(name, [0])) > 12000:
                function = getattr(driver, name)
                function(*[1] * len(inspect.signature(function).parameters))
        print({{name: version for name, version in old_machines.called.items() if version > 12000}})
    """)
    late = ast.literal_eval(late)
    replaced = vars(old_drivers.OldBindings(None, lambda name: 1, 12000)) | vars(
        old_drivers.OldBindings
    )
    assert late and late.keys() <= replaced.keys()
    assert max(late.values()) <= old_drivers.COMPLETE


@pytest.mark.parametrize(
    ("cuda", "milliseconds"),
    [(12000, old_machines.MILLISECONDS), (12060, old_machines.MILLISECONDS), (12080, 4), (13000, 4)],
)
def test_events_are_timed_on_any_driver(cuda, milliseconds):
    code = "start = cydnn.Event().record(); print(cydnn.Event().record().seconds_since(start))"
    assert float(on(cuda, code)) == milliseconds / 1000


def test_a_current_driver_gets_the_bindings_themselves():
    assert on(12080, "import cuda.bindings.driver as own; print(driver.start() is own)") == "True"


def test_driver_525_numbers_a_capture_and_says_that_it_names_no_kernels():
    code = """
        with pytest.raises(cydnn.LibraryError, match="driver 545"):
            driver.call(0, "cuFuncGetName", 1)
        print(driver.call(0, "cuStreamGetCaptureInfo", 1)[1])
    """
    assert int(on(12000, code)) == old_machines.CAPTURE


def test_a_driver_for_cuda_11_is_refused():
    assert "driver 525" in on(11080, "print(driver.unusable())")


def test_without_pools_memory_is_freed_after_a_wait_for_the_device():
    code = """
        x, y = cydnn.empty(1 << 20, "uint8"), cydnn.empty(1 << 21, "uint8", stream=cydnn.Stream())
        assert old_machines.blocks == {x.ptr: 1 << 20, y.ptr: 1 << 21}
        del x, y
        assert cydnn.memory_usage()[:2] == (0, 3 << 20) and not fake.log["plain free"]
        small = cydnn.empty(64, "uint8")
        del small
        cydnn.release_memory()
        wait = fake.log["wait for the device"][0]
        assert all(free.follows(wait) for free in fake.log["plain free"])
        assert not (fake.log["allocate"] or fake.log["free"])
        print(old_machines.blocks, cydnn.memory_usage().reserved)
    """
    assert on("MEMORY_POOLS_SUPPORTED=0", code) == "{} 0"


def test_without_pools_dropped_arrays_make_room_and_a_full_device_is_an_error():
    code = """
        for _ in range(20):
            cydnn.empty(100 << 20, "uint8")
        large = cydnn.empty(1000 << 20, "uint8")
        with pytest.raises(cydnn.OutOfMemoryError, match="could not allocate"):
            cydnn.empty(100 << 20, "uint8")
        print(len(old_machines.blocks))
    """
    assert on("MEMORY_POOLS_SUPPORTED=0", code) == "1"


@pytest.mark.parametrize("shares", [0, 1])
def test_a_pageable_upload_waits_only_where_the_gpu_may_read_the_source_itself(shares):
    code = """
        x = cydnn.to_device(np.ones(4, "float32"))
        x.copy_from(np.zeros(4, "float64"), blocking=False)
        print(len(fake.log["upload"]), len(fake.log["wait for a stream"]))
    """
    assert on(f"PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES={shares}", code) == f"2 {2 * shares}"


def test_a_v100_gets_a_handle_or_the_command_for_its_cudnn():
    code = """
        try:
            print(cydnn.Handle().device)
        except cydnn.LibraryError as error:
            print(error)
    """
    said = on("capability=(7, 0)", code)
    assert said.endswith(remedies.VOLTA) if cydnn.cudnn_version() >= 91100 else said == "0"


def test_an_nvrtc_that_lacks_the_gpu_names_the_command():
    source = "__global__ void run() {}"
    with pytest.raises(cydnn.LibraryError, match=r"sm_990\. Run: pip install --upgrade nvidia-cuda-nv"):
        compiler.compile_source(source, "run", (99, 0))
    with pytest.raises(cydnn.LibraryError, match=r"sm_30\. Run: pip install nvidia-cuda-nvrtc-cu12"):
        compiler.compile_source(source, "run", (3, 0))


@pytest.fixture
def both_nvrtcs(tmp_path):
    """A folder with an empty library as the wheel of the NVRTC that is not installed."""
    other = {12: 13, 13: 12}[compiler.version()[0]]
    path = Path(tmp_path, "nvidia", {12: "cuda_nvrtc", 13: "cu13"}[other], f"lib/libnvrtc.so.{other}")
    path.parent.mkdir(parents=True)
    command = ["cc", "-shared", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
    subprocess.run(command, input="int nothing;", text=True, check=True)
    return tmp_path


@pytest.mark.parametrize("first", ["cudnn", "nvrtc"])
@pytest.mark.parametrize(
    ("cuda", "bindings", "chosen"),
    [(12040, "13.0.3", 12), (13000, "12.9.4", 12), (13000, "13.0.3", 13)],
)
def test_of_two_nvrtcs_the_one_for_the_driver_and_the_extra_is_loaded(
    both_nvrtcs, first, cuda, bindings, chosen
):
    code = f"""
        import site, sys, cuda.bindings
        sys.path.append({str(both_nvrtcs)!r})
        folders = [*site.getsitepackages(), sys.path[-1]]
        site.getsitepackages = lambda: folders
        cuda.bindings.__version__ = {bindings!r}
        libraries.load({first!r})
        print(libraries.load("nvrtc").path)
    """
    assert on(cuda, code).endswith(f"libnvrtc.so.{chosen}")
