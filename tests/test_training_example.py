"""docs/examples/train.cu and its port."""

import re
import runpy
import shutil

import numpy as np
import pytest

from cydnn import capi
from support import training
from support.training import EXAMPLES

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
STEPS, BATCH = 6, 3


def test_the_port_makes_the_c_programs_calls_and_launches_in_their_order():
    in_c, in_python = ((EXAMPLES / name).read_text() for name in ("train.cu", "train.py"))
    kernels = "|".join(re.findall(r"__global__ void (\w+)", in_c))
    call = re.compile(rf"\b(cu(?:dnn|da|blas|rand)[A-Z]\w+|{kernels})(?:\(|<<<)")
    calls = call.findall(in_c.partition(" main(")[2])
    assert len(calls) > 50
    assert calls == call.findall(in_python.partition(" main(")[2])


@needs_nvcc
def test_the_c_program_compiles_and_links(tmp_path):
    program = training.build(tmp_path, "sm_90").read_bytes()
    assert b"cudnnConvolutionBackwardFilter" in program and b"softmax_loss" in program


def run_port(capsys):
    """The port's losses, and what cuRAND drew for it: four sets of weights, and then the noise."""
    main, drawn = runpy.run_path(str(EXAMPLES / "train.py"))["main"], []

    def draw(generator, pointer, count, *moments):
        capi.curandGenerateNormal(generator, pointer, count, *moments)
        drawn.append(pointer[:count].to_host())

    main.__globals__["curandGenerateNormal"] = draw
    main(STEPS, BATCH)
    return training.losses_in(capsys.readouterr().out), drawn


def pytorchs_losses(torch, drawn):
    nn = torch.nn
    layers = [nn.Conv2d(c, k, 3, stride, 1) for c, k, stride in [(3, 32, 1), (32, 64, 2), (64, 64, 2)]]
    linear = nn.Linear(64 * 8 * 8, 10)
    activated = [part for layer in layers for part in (layer, nn.LeakyReLU(0.1))]
    network = nn.Sequential(*activated, nn.Flatten(), linear).double()
    for layer, weights in zip([*layers, linear], drawn[:-1], strict=True):
        layer.weight.data.view(-1).copy_(torch.from_numpy(weights))
        layer.bias.data.zero_()
    images = torch.from_numpy(drawn[-1]).double().reshape(4 * BATCH, -1)
    labels = torch.arange(4 * BATCH) % 10
    for image, label in zip(images, labels, strict=True):
        image[label::10] += 1.5
    batches = list(zip(images.reshape(4, BATCH, 3, 32, 32), labels.reshape(4, BATCH), strict=True))
    optimizer, losses = torch.optim.SGD(network.parameters(), 0.001, 0.9), []
    for step in range(STEPS):
        x, y = batches[step % 4]
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(network(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("plans", [False, True], ids=["legacy", "plans"])
def test_the_ports_losses_are_pytorchs(device, torch, capsys, plans):
    before = capi.use_plans(plans)
    try:
        losses, drawn = run_port(capsys)
    finally:
        capi.use_plans(before)
    tolerance = 1e-5 if device == "cpu" else 2e-2  # a GPU may use TF32
    np.testing.assert_allclose(losses, pytorchs_losses(torch, drawn), rtol=tolerance)


def test_the_files_own_kernels_give_pytorchs_losses(cpu_handle, emulated_own, torch, capsys):
    losses, drawn = run_port(capsys)
    assert len(emulated_own) == 6
    np.testing.assert_allclose(losses, pytorchs_losses(torch, drawn), rtol=1e-5)


def test_the_port_learns(device):
    losses = training.losses_in(training.run_port(device, 16, 3))
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) / 2


@pytest.mark.gpu
@needs_nvcc
def test_the_port_gives_the_c_programs_bits(tmp_path):
    program = training.build(tmp_path)
    for arguments in (40, 64), (7, 5):
        losses = training.losses_in(training.run_c(program, *arguments))
        assert len(set(losses)) == arguments[0] and np.isfinite(losses).all()
        assert training.losses_in(training.run_port(0, *arguments)) == losses
