"""For each kind of problem, the eager calls that a PyTorch program would make."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, singledispatch
from typing import TypeAlias

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from cydnn._calls.failures import not_supported
from cydnn.tuning.attention.problem import AttentionProblem
from cydnn.tuning.convolution import ConvolutionProblem
from cydnn.tuning.fused import FusedConvolutionProblem
from cydnn.tuning.gemm import GemmProblem
from cydnn.tuning.norms.problem import NormalizationProblem
from cydnn.tuning.problems import Problem
from cydnn.tuning.rnn import RNNProblem

Tensors: TypeAlias = Mapping[str, torch.Tensor]
# It gives the problem's outputs in their order, but for statistics, which PyTorch keeps to itself.
Call: TypeAlias = Callable[[], Sequence[torch.Tensor]]
Function: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_ACTIVATIONS: dict[str | None, Function] = {
    None: lambda x: x,
    "identity": lambda x: x,
    "relu": torch.relu_,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": partial(functional.silu, inplace=True),
}
_NETWORKS = {
    "lstm": torch.nn.LSTM,
    "gru": torch.nn.GRU,
    "tanh": partial(torch.nn.RNN, nonlinearity="tanh"),
    "relu": partial(torch.nn.RNN, nonlinearity="relu"),
}


@singledispatch
def call_for(problem: Problem, tensors: Tensors) -> Call:
    """The work to time, on the problem's operands. What a program would do only once is done here."""
    raise not_supported("PyTorch has no one call for this kind of problem")


def _refuse(problem: Problem, *keywords: str) -> None:
    """Refuse a problem that has any of these rare keywords."""
    given = problem._keywords()
    for name in keywords:
        if name in given:
            raise not_supported(f"PyTorch's call has no {name} {given[name]}")


def _gradients(
    forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor], dy: torch.Tensor
) -> Call:
    """The backward pass alone."""
    for tensor in inputs:
        tensor.requires_grad_()
    return partial(torch.autograd.grad, forward(), inputs, dy, retain_graph=True)


def _geometry(problem: ConvolutionProblem) -> tuple[object, ...]:
    """The arguments of ATen's convolutions, from the stride to the groups."""
    _refuse(problem, "mode")
    if problem.x.dtype.kind in "iu":
        raise not_supported("PyTorch's convolutions take no integers")
    conv = problem.conv
    return conv.stride, conv.padding, conv.dilation, False, [0] * len(conv.stride), conv.groups


@call_for.register
def _convolution(problem: ConvolutionProblem, tensors: Tensors) -> Call:
    geometry = _geometry(problem)
    if problem.direction == "forward":
        return lambda: [torch.convolution(tensors["x"], tensors["w"], None, *geometry)]
    # Of the operand whose gradient it computes, PyTorch reads only the shape and the strides.
    x, w = (tensors[name if name in tensors else f"d{name}"] for name in "xw")
    which = 0 if problem.direction == "backward_data" else 1
    wanted = [index == which for index in range(3)]
    backward = partial(
        torch.ops.aten.convolution_backward, tensors["dy"], x, w, None, *geometry, wanted
    )
    return lambda: [backward()[which]]


def _activation(mode: str, coef: float) -> Function:
    if mode == "clipped_relu":
        return lambda x: x.clamp_(0, coef)
    if mode == "elu":
        return partial(functional.elu_, alpha=coef)
    if mode == "swish":
        return _ACTIVATIONS["silu"] if coef == 1 else lambda x: x * torch.sigmoid(coef * x)
    return _ACTIVATIONS[mode]


@call_for.register
def _fused_convolution(problem: FusedConvolutionProblem, tensors: Tensors) -> Call:
    geometry, epilogue = _geometry(problem.convolution), problem.epilogue
    activation = _activation(*epilogue.activation.formula)
    w, bias = tensors["w"] * epilogue.alpha1, tensors["bias"].flatten()

    def call() -> list[torch.Tensor]:
        y = torch.convolution(tensors["x"], w, bias, *geometry)
        if "z" in tensors:
            y.add_(tensors["z"], alpha=epilogue.alpha2)
        return [activation(y)]

    return call


@call_for.register
def _gemm(problem: GemmProblem, tensors: Tensors) -> Call:
    a, b = (
        tensors[name].mT if op == "T" else tensors[name]
        for name, op in zip("ab", problem.transpose, strict=True)
    )
    bias, activation = tensors.get("bias"), _ACTIVATIONS[problem.activation]
    if problem.dtype.startswith("float8"):
        one = torch.ones(1, device=a.device)
        scales = tensors.get("scale_a", one), tensors.get("scale_b", one)
        settings = {"out_dtype": tensors["c"].dtype, "use_fast_accum": problem.fast_accumulation}
        product = partial(torch._scaled_mm, a, b, *scales, bias=bias, **settings)
        return lambda: [activation(product())]
    _refuse(problem, "scale_a", "scale_b", "out_dtype")
    if problem.dtype == "int8":
        _refuse(problem, "bias", "activation")
        return lambda: [torch._int_mm(a, b)]
    if bias is None:
        return lambda: [activation(a @ b)]
    with_bias = torch.addmm if problem.batch == 1 else torch.baddbmm
    return lambda: [activation(with_bias(bias, a, b))]


@call_for.register
def _rnn(problem: RNNProblem, tensors: Tensors) -> Call:
    _refuse(problem, "clip")
    given, w = problem._keywords(), tensors["w"]
    if given.get("bias") in ("input", "recurrent"):
        _refuse(problem, "bias")
    projection = {"proj_size": given["projection_size"]} if "projection_size" in given else {}
    network = _NETWORKS[given["cell"]](
        given["input_size"],
        given["hidden_size"],
        num_layers=given["layers"],
        bias="bias" not in given,
        bidirectional=given["bidirectional"],
        device=w.device,
        dtype=w.dtype,
        **projection,
    )
    # A weight space has all the matrices, and then all the biases.
    parameters = sorted(network.parameters(), key=lambda parameter: -parameter.ndim)
    with torch.no_grad():
        for parameter, values in zip(parameters, w.split([p.numel() for p in parameters]), strict=True):
            parameter.copy_(values.view_as(parameter))
    x = tensors["x"].view(given["steps"], given["batch"], -1)
    if not problem.training:
        network.eval().requires_grad_(False)
        return lambda: [network(x)[0]]
    dy, inputs = tensors["dy"].view(*x.shape[:2], -1), [*parameters, x.requires_grad_()]
    return lambda: torch.autograd.grad(network(x)[0], inputs, dy)[:-1]


def _mask(problem: AttentionProblem, device: torch.device) -> torch.Tensor | None:
    """For what `is_causal` cannot say."""
    if problem.window:
        diagonal = problem.keys - problem.queries if problem.causal == "bottom_right" else 0
        seen = torch.ones(problem.queries, problem.keys, dtype=torch.bool, device=device)
        return seen.tril(diagonal).triu(diagonal - problem.window + 1)
    if problem.causal == "bottom_right":
        return causal_lower_right(problem.queries, problem.keys)
    return None


@call_for.register
def _attention(problem: AttentionProblem, tensors: Tensors) -> Call:
    _refuse(problem, "lengths", "tokens", "pages", "bias_gradient")
    if problem.bias and problem.causal:
        raise not_supported("PyTorch's call takes a bias or a causal mask, not both")
    q, k, v = (tensors[name].requires_grad_(problem.statistics) for name in "qkv")
    mask = tensors["bias"] if problem.bias else _mask(problem, q.device)
    forward = partial(
        functional.scaled_dot_product_attention,
        q,
        k,
        v,
        attn_mask=mask,
        dropout_p=problem.dropout,
        is_causal=bool(problem.causal) and mask is None,
        scale=problem.scale,
        enable_gqa=problem.key_heads < problem.heads,
    )
    if problem.direction == "backward":
        return _gradients(forward, [q, k, v], tensors["do"])
    return lambda: [forward()]


@call_for.register
def _normalization(problem: NormalizationProblem, tensors: Tensors) -> Call:
    x, weight, epsilon = tensors["x"], tensors.get("weight"), problem.epsilon
    bias = torch.zeros_like(tensors["dbias"]) if "dbias" in tensors else tensors.get("bias")
    if problem.norm == "rms" and bias is not None:
        raise not_supported("PyTorch's RMS norm has no bias")
    forward = {
        "layer": partial(functional.layer_norm, x, x.shape[-1:], weight, bias, epsilon),
        "rms": partial(functional.rms_norm, x, x.shape[-1:], weight, epsilon),
        "group": partial(functional.group_norm, x, problem.groups or 1, weight, bias, epsilon),
        "batch": partial(functional.batch_norm, x, None, None, weight, bias, True, eps=epsilon),
    }[problem.norm]
    if problem.direction == "backward":
        return _gradients(
            forward, [each for each in (x, weight, bias) if each is not None], tensors["dy"]
        )
    return lambda: [forward()]
