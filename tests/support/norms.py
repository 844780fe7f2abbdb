"""What PyTorch computes for a `NormalizationProblem`, in float64."""

import numpy as np
import torch
import torch.nn.functional as T


def _statistics(problem, x):
    if problem.norm == "batch":
        rows = x.transpose(0, 1).flatten(1)
    elif problem.norm == "group":
        rows = x.reshape(len(x), problem.groups, -1)
    else:
        rows = x[..., None, :]
    mean = torch.zeros_like(rows[..., 0]) if problem.norm == "rms" else rows.mean(-1)
    variance = (rows - mean[..., None]).square().mean(-1)
    return {"mean": mean, "invstd": (variance + problem.epsilon).rsqrt()}


def by_pytorch(problem, x, weight=None, bias=None, dy=None):
    """Forward's outputs by name, and with `dy`, backward's too."""
    x = torch.tensor(np.asarray(x, float), requires_grad=True)
    size = x.shape[1 if problem.norm in ("group", "batch") else -1]
    weight, bias = (
        torch.tensor(np.full(size, neutral if given is None else given, float), requires_grad=True)
        for given, neutral in ((weight, 1), (bias, 0))
    )
    if problem.norm == "layer":
        y = T.layer_norm(x, (size,), weight, bias, problem.epsilon)
    elif problem.norm == "rms":
        y = T.rms_norm(x, (size,), weight, problem.epsilon) + bias
    elif problem.norm == "group":
        y = torch.group_norm(x, problem.groups, weight, bias, problem.epsilon)
    else:
        y = torch.batch_norm(x, weight, bias, None, None, True, 0, problem.epsilon, False)
    results = {"y": y, **_statistics(problem, x)}
    if dy is not None:
        gradients = torch.autograd.grad(y, (x, weight, bias), torch.tensor(np.asarray(dy, float)))
        results |= zip(("dx", "dweight", "dbias"), gradients, strict=True)
    return {name: value.detach().numpy() for name, value in results.items()}
