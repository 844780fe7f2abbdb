"""The RNNs and the CTC loss of `cydnn.functional`."""

import math

import torch
import torch.nn.functional as T
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from campaign.calls import gradients, on_device
from campaign.problems import precision_of_products
from cydnn import functional as F


def _network(problem, call, options):
    """PyTorch's module, and the operands that hold its weights."""
    cell, hidden = call.forward_name, problem.size(32)
    settings = {
        "num_layers": problem.pick(1, 1, 2, 3),
        "bidirectional": problem.chance(0.4),
        "bias": problem.chance(0.8),
        "batch_first": options["batch_first"],
    }
    if cell == "lstm" and hidden > 1 and problem.chance(0.25):
        settings["proj_size"] = problem.between(1, hidden - 1)
    # Rounding can put a sum on the other side of ReLU's corner, which changes the gradient.
    if cell == "rnn" and (call.dtype == "float64" or not call.is_backward):
        settings["nonlinearity"] = options["nonlinearity"] = problem.pick("tanh", "relu")
    problem.describe(**settings)
    module = getattr(torch.nn, cell.upper())(problem.size(32), hidden, **settings).double()
    weights = {}
    for name, parameter in module.named_parameters():
        deviation = 0.5 / math.sqrt(parameter.shape[1]) if parameter.ndim > 1 else 0.25
        values = problem.uniform(parameter.shape, -1.7, 1.7) * deviation
        weights[name] = problem.input(name, values, call.dtype, freedoms=())
    module.load_state_dict({name: weight.values for name, weight in weights.items()})
    return module, weights


def recurrent(problem, call):
    cell, (steps, batch) = call.forward_name, problem.shape(7, 9)
    options = {"batch_first": problem.chance(0.3), "math_type": problem.pick("default", "fma")}
    if problem.chance(0.4):
        options["lengths"] = [problem.between(1, steps) for _ in range(batch)]
    module, weights = _network(problem, call, options)
    problem.describe(math_type=options["math_type"], lengths=options.get("lengths"))
    call.precision = precision_of_products(call.dtype)  # the GPU's own tanh has TF32's digits
    outer = (batch, steps) if module.batch_first else (steps, batch)
    x = call.input("input", problem.normal((*outer, module.input_size)))
    count = module.num_layers * (2 if module.bidirectional else 1)
    sizes = {"h": module.proj_size or module.hidden_size}
    if cell == "lstm":
        sizes["c"] = module.hidden_size
    first = [call.input(f"{s}x", problem.normal((count, batch, n), 0.5)) for s, n in sizes.items()]

    leaves = [operand.values.requires_grad_() for operand in (x, *first)]
    lengths = options.get("lengths", [steps] * batch)
    packed = pack_padded_sequence(leaves[0], lengths, module.batch_first, enforce_sorted=False)
    y, last = module(packed, tuple(leaves[1:]) if cell == "lstm" else leaves[1])
    y = pad_packed_sequence(y, module.batch_first, total_length=steps)[0]
    last = dict(zip((f"{s}y" for s in sizes), last if cell == "lstm" else [last], strict=True))

    def forward(handle, **more):
        arrays = {name: weight.array for name, weight in weights.items()}
        return getattr(F, cell)(
            x.array, arrays, *map(on_device, first), **options, **more, handle=handle
        )

    if not call.is_backward:
        call.gives(y.detach())
        call.also_gives(**{name: state.detach() for name, state in last.items()})
        problem.run = lambda handle, way: call.named(forward(handle, out=on_device(call.out)))
        return
    results = {"y": y, **last}
    given = [call.input(f"d{name}", problem.normal(part.shape)) for name, part in results.items()]
    torch.autograd.backward(list(results.values()), [operand.values for operand in given])
    scale = max(1, *(leaf.grad.abs().max() for leaf in leaves))
    call.gives(leaves[0].grad, scale)
    call.also_gives(scale, **{f"d{s}x": leaf.grad for s, leaf in zip(sizes, leaves[1:], strict=True)})
    for name, parameter in module.named_parameters():
        terms = max(scale * math.sqrt(steps * batch), parameter.grad.abs().max())
        problem.expect(f"d{name}", parameter.grad, call.precision, terms)

    def run(handle, way):
        state, (dy, *dlast) = forward(handle, return_state=True)[-1], map(on_device, given)
        backward = getattr(F, call.name)
        dx, dweights, *dfirst = backward(dy, state, *dlast, out=on_device(call.out), handle=handle)
        return call.named((dx, *dfirst)) | {f"d{name}": dweights[name] for name in weights}

    problem.run = run


def ctc_loss(problem, call):
    batch, symbols = problem.size(5), 1 + problem.size(30)
    blank, reduction = problem.between(0, symbols - 1), problem.pick("none", "mean", "sum")
    target_lengths = [problem.size(8) for _ in range(batch)]
    # A symbol that repeats needs a blank between.
    input_lengths = [2 * length - 2 + problem.size(9) for length in target_lengths]
    letters = [symbol for symbol in range(symbols) if symbol != blank]
    targets = [problem.pick(*letters) for _ in range(sum(target_lengths))]
    texts = targets, input_lengths, target_lengths
    steps = max(input_lengths) + problem.pick(0, 0, 3)
    x = call.input("log_probs", problem.normal((steps, batch, symbols)))
    if call.dtype in ("float64", "float32"):
        call.precision = "tf32"  # cuDNN adds logarithms in float32, which loses digits

    def formula(scores):
        return T.ctc_loss(scores.log_softmax(2), *map(torch.tensor, texts), blank, reduction)

    loss = formula(x.values)
    if call.is_backward:
        dloss = call.input("grad_output", problem.uniform(loss.shape))
        call.gives(*gradients(formula, dloss, x), scale=0.1)
        call.takes(dloss, x, *texts, blank, reduction)
    else:
        call.gives(loss)
        call.takes(x, *texts, blank, reduction)
