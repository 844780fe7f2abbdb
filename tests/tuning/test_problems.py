"""What every kind of problem promises."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import cydnn
from cydnn import capi, graph
from cydnn._backend.operations import Matmul, Operation
from cydnn.tuning.choices import choice_from
from cydnn.tuning.graph import GraphBacked
from cydnn.tuning.scratch import Scratch
from support.graphs import build

LAYER = (2, 16, 6, 6), (16, 16, 3, 3), "float16", "NHWC"


@dataclass(frozen=True)
class Scaled(GraphBacked):
    """A kind that gives only its graph: x * scale, where x may be the output."""

    size: int
    _kind = "Scaled"

    @classmethod
    def of(cls, size):
        return cls(size)

    @property
    def _graph(self):
        x, scale = (graph.Tensor((1, 8, self.size), name=name) for name in ("x", "scale"))
        return cydnn.GraphProblem.of([x, scale], x * scale)

    @property
    def _operands(self):
        x, *rest = super()._operands
        return x._replace(may_be_output=True), *rest

    def _key(self):
        return {"size": self.size}

    _keywords = _key


PROBLEMS = {
    "convolution": lambda: cydnn.ConvolutionProblem.of(
        *LAYER, direction="backward_data", stride=(1, 2)
    ),
    "fused": lambda: cydnn.FusedConvolutionProblem.of(*LAYER, padding=1, residual=True, alpha2=0.5),
    "swish": lambda: cydnn.FusedConvolutionProblem.of(*LAYER, activation="swish", coef=2),
    "gemm": lambda: cydnn.GemmProblem.of(8, 16, 24, "bfloat16", transpose="NT", batch=2),
    "fp8 gemm": lambda: cydnn.GemmProblem.of(
        8, 16, 24, "float8_e4m3fn", out_dtype="float16", scale_a="row", bias=True, activation="silu"
    ),
    "rnn": lambda: cydnn.RNNProblem.of("gru", 8, 8, 2, 3, direction="training", algos="standard"),
    "graph": lambda: build("convolution_with_a_constant")[0].problem,
    "norm": lambda: build("rms_norm_with_its_statistic")[0].problem,
    "attention": lambda: cydnn.AttentionProblem.of(
        2, 4, 40, 32, key_heads=2, causal=True, order="BSHD", direction="backward"
    ),
    "normalization": lambda: cydnn.NormalizationProblem.of("rms", (24, 64), statistics=True),
    "graph-backed": lambda: Scaled(16),
}


@pytest.fixture(params=PROBLEMS)
def problem(request):
    return PROBLEMS[request.param]()


def test_a_problem_is_made_again_from_its_keywords(problem):
    assert isinstance(problem, cydnn.Problem)
    assert type(problem).of(**problem._keywords()) == problem


def test_problems_pickle_and_have_keys_of_their_own():
    problems = [make() for make in PROBLEMS.values()]
    assert pickle.loads(pickle.dumps(problems[:-1])) == problems[:-1]
    assert len({json.dumps([x._kind, x._key()]) for x in problems}) == len(problems)


def test_a_problem_is_searched_checked_saved_and_run(handle, problem, tmp_path):
    cydnn.use_cache(tmp_path / "searches.json")
    results = problem.search(handle, check=True, time_budget=60)
    cydnn.forget_searches()
    cydnn.use_cache(tmp_path / "searches.json")
    plan, scratch = problem.plan(handle), Scratch(problem, handle.stream, check=True)
    scratch.poison()
    plan(*scratch.inputs, *scratch.outputs)
    assert (plan.choice, problem.search(handle).saved) == (results[0].choice, True)
    assert scratch.error() < problem.tolerance


def test_the_first_operand_may_be_the_output_too(handle):
    x, scale = (cydnn.empty((1, 8, 16)).fill(n) for n in (2, 3))
    plan = Scaled(16).plan(handle)
    plan(x, scale, x)
    assert (x.to_host() == 6).all()
    with pytest.raises(cydnn.ArgumentError, match="is the same memory as scale"):
        plan(x, scale, scale)


def test_a_fused_problem_is_the_one_that_descriptors_give(cpu_handle):
    problem, conv = PROBLEMS["fused"](), cydnn.ConvolutionDescriptor(1)
    x, bias = (cydnn.TensorDescriptor(shape, *LAYER[2:]) for shape in (LAYER[0], (1, 16, 1, 1)))
    w = cydnn.FilterDescriptor(*LAYER[1:])
    found = conv.search_forward_bias_activation(cpu_handle, x, w, bias, x, z_desc=x, alpha2=0.5)
    assert found.problem == problem


def test_two_operations_with_no_fields_have_different_keys():
    @dataclass(frozen=True)
    class Other(Operation):
        lower = None

    a = graph.Tensor((4, 4))
    product = cydnn.GraphProblem.of(a, a @ a)
    assert isinstance(product.nodes[0].operation, Matmul)
    other = cydnn.GraphProblem(
        **{**vars(product), "nodes": (product.nodes[0]._replace(operation=Other()),)}
    )
    assert other._key() != product._key()


ENGINE = cydnn.Engine(62, ((2, 0), (13, 1)))
FFT = cydnn.Algorithm(capi.CUDNN_CONVOLUTION_FWD_ALGO_FFT, capi.CUDNN_FMA_MATH)


@pytest.mark.parametrize(
    "choice",
    [
        ENGINE,
        FFT,
        cydnn.OwnKernel("depthwise", (("rows", 2),)),
        cydnn.Unfused(cydnn.Repacked("NHWC", FFT)),
        cydnn.Unfused(cydnn.Rewritten("a rewrite", cydnn.Rewritten("another", ENGINE))),
    ],
)
def test_a_choice_comes_back_from_its_record_and_its_source(choice):
    for again in choice_from(json.loads(json.dumps(choice._record()))), eval(choice._python()):
        assert (again, repr(again)) == (choice, repr(choice))


def test_an_input_is_filled_from_its_range(cpu_handle):
    problem = cydnn.RNNProblem.of("gru", 100, 100, 2, 3)
    x, w = (
        np.abs(array.to_host()).max() for array in Scratch(problem, cpu_handle.stream, False).inputs
    )
    assert (0.9 < x <= 1, 0.09 < w <= 0.1001) == (True, True)
