"""Every kernel's source compiles for every generation of GPU that the installed NVRTC knows."""

import pytest

import cydnn
from cydnn import ConvolutionProblem, detection, ops
from cydnn import functional as F
from cydnn._kernels import launcher
from cydnn.runtime import compiler, copies, devices
from cydnn.tuning import depthwise, epilogue, narrow, small
from cydnn.tuning.attention import moves
from cydnn.tuning.batch_norm.kernels import Kernels
from cydnn.tuning.rewrites import mending, summing
from cydnn.tuning.stepwise import stages
from cydnn.tuning.ways import Terms
from support import ROOT

TARGETS = 70, 75, 80, 86, 89, 90, 100, 120
FILES = {path.name: path.read_text() for path in (ROOT / "cydnn").rglob("*.cu")}
# These multiply on Ampere's tensor cores, so no older GPU is offered them.
NEED_AMPERE = "narrow.cu", "narrow_filter.cu", "small.cu"


def launch_convolutions(handle):
    runners = []
    for module, input, filter, groups, directions in (
        (depthwise, (2, 8, 9, 9), (8, 1, 3, 3), 8, ("forward", "backward_filter")),
        (narrow, (2, 3, 16, 16), (16, 3, 3, 3), 1, ("forward", "backward_filter")),
        (small, (2, 64, 9, 9), (24, 64, 3, 3), 1, ("forward",)),
    ):
        for direction in directions:
            settings = {"groups": groups, "direction": direction}
            problem = ConvolutionProblem.of(input, filter, "bfloat16", "NHWC", **settings)
            runners.append(next(module.ways(handle, problem, Terms())).build())
    stem = ConvolutionProblem.of((1, 3, 8, 8), (8, 3, 3, 3), "float16", "NHWC", stride=2)
    after = epilogue.Epilogue(epilogue.IDENTITY, 1.0, None)
    runners += [
        mending.mending(stem, 1, 1.0, devices.CPU),
        epilogue.epilogue_runner(after, stem.y.layout, devices.CPU),
        launcher.KernelRunner(summing.summing(stem.y.layout, 2, 0), devices.CPU, 3, [0.0]),
    ]
    room = cydnn.zeros(1 << 20, "float32")
    for runner in runners:
        runner.run(handle, [room.ptr] * 3, room.ptr)
    rewritten = cydnn.Rewritten("space-to-depth", stem.plan(handle).choice)
    stem.plan(handle, rewritten)(*(cydnn.zeros(x.shape, x.dtype, format="NHWC") for x in stem.layouts))


def launch_layers(handle):
    x = cydnn.zeros((2, 16, 4, 8), "bfloat16")
    ops.local_response_norm(x, 3)
    ops.max_pool_with_indices(x, 2)
    ops.sort(x)
    ops.copy(x, format="NHWC")
    ops.softmax(x, 1)
    ops.gelu(x)
    F.scaled_dot_product_attention(x, x, x)
    vectors = [cydnn.zeros(16, "float32") for _ in range(6)]
    kernels = Kernels(x.layout, vectors[0].layout, True, epilogue.IDENTITY)
    kernels.forward(handle, x, x.copy(), *vectors[:4], 1e-5, *vectors[4:], 0.1, None, None)
    boxes = cydnn.zeros((2, 4), "float32")
    detection.nms(boxes, cydnn.zeros(2, "float32"), 0.5)
    detection.match(boxes, cydnn.zeros((1, 2, 4), "float32"), cydnn.zeros((1, 2), "int32"))


@pytest.fixture(scope="module")
def kernels():
    """The text, name and options of one kernel from each file, and of the formulas above."""
    found = {
        "strided.cu": (copies.STRIDED_SOURCE.read_text(), "strided", ()),
        "stage.cu": (stages._source(), "run", ()),
        "moves.cu": (moves._source(False), "run", ()),
    }

    def note(program, *arguments):
        files = (name for name, text in FILES.items() if text in program.source)
        found.setdefault(next(files, hash(program.source)), (program.source, "run", program.options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "on_reference", note)
        patch.setenv("CYDNN_DEVICE", "cpu")
        with cydnn.Handle() as handle:
            launch_convolutions(handle)
            launch_layers(handle)
    return found


def test_no_source_is_left_out(kernels):
    assert FILES.keys() - kernels.keys() == set()
    assert kernels.keys() - FILES.keys()


@pytest.mark.parametrize("target", TARGETS, ids="sm_{}".format)
def test_each_kernel_compiles(kernels, target):
    if target not in compiler.targets():
        pytest.skip("needs an NVRTC that compiles for that GPU")
    for file, (source, name, options) in kernels.items():
        if target >= 80 or file not in NEED_AMPERE:
            compiled = compiler.compile_source(source, name, divmod(target, 10), options)
            assert compiled.cubin.startswith(b"\x7fELF"), file
