import os
import re
import runpy
import shutil
import subprocess

import numpy as np
import pytest

import cydnn
from cydnn.runtime import libraries
from support import ROOT, assert_close, headers, python

EXAMPLES = ROOT / "docs" / "examples"


def run_example(name, device, *arguments):
    result = python(EXAMPLES / name, *arguments, CYDNN_DEVICE=str(device), OMP_NUM_THREADS="1")
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_port_makes_the_c_programs_calls_and_the_guide_quotes_both():
    sources = [(EXAMPLES / name).read_text() for name in ("layer.c", "layer.py")]
    in_c, in_python = (re.findall(r"\b(cu(?:dnn|da)[A-Z]\w+)\(", source) for source in sources)
    assert in_c == in_python
    quoting_part = (ROOT / "docs" / "porting.md").read_text().partition("## The rules")[0]
    rows = re.findall(r"^\| `(.*;)` \| `(.*)` \|$", quoting_part, re.M)
    assert len(rows) > 10
    assert all(line in source for row in rows for line, source in zip(row, sources, strict=True))


def test_the_port_computes_what_pytorch_does(device, torch, tmp_path):
    run_example("layer.py", device, tmp_path / "port.bin")
    x, w, b = (
        (torch.arange(np.prod(shape)).reshape(shape) % period).double() / period - 0.5
        for shape, period in [((4, 8, 32, 32), 101), ((16, 8, 3, 3), 37), ((16,), 7)]
    )
    expected = torch.max_pool2d(torch.conv2d(x, w, b, padding=1).relu(), 2)
    assert_close(np.fromfile(tmp_path / "port.bin", np.float32), expected.numpy().ravel())


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_port_gives_the_c_programs_bits(tmp_path):
    library = libraries.load("cudnn").path
    link = ["-Xlinker", library]
    command = ["nvcc", "-w", f"-I{headers.folder()}", EXAMPLES / "layer.c", "-o", tmp_path / "layer"]
    subprocess.run([*command, *link], check=True)
    paths = f"{library.rpartition('/')[0]}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    subprocess.run([tmp_path / "layer", tmp_path / "c.bin"], check=True, env={"LD_LIBRARY_PATH": paths})
    run_example("layer.py", 0, tmp_path / "port.bin")
    assert np.fromfile(tmp_path / "c.bin", np.float32).any()
    assert (tmp_path / "c.bin").read_bytes() == (tmp_path / "port.bin").read_bytes()


def test_lenet_reads_97_percent_of_the_held_out_digits(device):
    pytest.importorskip("sklearn")
    epochs = re.findall(r"loss ([\d.]+), ([\d.]+)%", run_example("lenet.py", device))
    (first_loss, _), *_, (last_loss, right) = np.array(epochs, float)
    assert right >= 97 and last_loss < first_loss / 10


def test_darknets_layer_passes_its_gradient_check(device):
    assert float(run_example("darknet_layer.py", device).split()[-1]) < 1e-5


@pytest.mark.parametrize(
    "options",
    [{"smooth": 0.1, "groups": 2}, {"mode": "binary", "batch_norm": True}, {"mode": "xnor"}],
    ids=["plain", "binary", "xnor"],
)
def test_darknets_layer_computes_what_its_definition_does_in_pytorch(device, torch, rng, options):
    layer = runpy.run_path(EXAMPLES / "darknet_layer.py")["Layer"](4, 6, 3, dtype="float64", **options)
    T, mode = torch.nn.functional, options.get("mode")
    x, d = torch.tensor(rng.standard_normal((3, 4, 5, 5))), torch.tensor(rng.random((3, 6, 5, 5)))
    layer.biases.copy_from(rng.standard_normal(6))
    w, b, scales = (torch.tensor(p.to_host()) for p in (layer.weights, layer.biases, layer.scales))
    a = w.abs().mean((1, 2, 3), keepdim=True)
    used = (x >= 0).double() * 2 - 1 if mode == "xnor" else x, torch.where(w > 0, a, -a) if mode else w
    leaves = [t.clone().requires_grad_() for t in (*used, b, scales)]
    z = T.conv2d(*leaves[:2], padding=1, groups=options.get("groups", 1))
    if options.get("batch_norm"):
        z = T.batch_norm(z, None, None, leaves[3], training=True)
    y = T.leaky_relu(z + leaves[2][:, None, None], 0.1)
    around, cells = (T.avg_pool2d(t, 5, 1, 2) * 25 for t in (y.detach(), torch.ones_like(y)))
    delta = d + options.get("smooth", 0) * (around - cells * y.detach())
    dx, dw, db, dscales = torch.autograd.grad(y, leaves, delta, materialize_grads=True)

    assert_close(layer.forward(cydnn.to_device(x.numpy())), y.detach(), 1e-9)
    ours = cydnn.zeros(x.shape, "float64")
    for _ in range(2):  # gradients add up
        layer.backward(cydnn.to_device(d.numpy()), ours)
    assert_close(ours, 2 * dx * (x.abs() < 1 if mode == "xnor" else 1), 1e-9)
    layer.update(3, rate=0.01, decay=0.02, clip=0.4)
    u = 2 * dw - 0.02 * 3 * w
    assert_close(layer.weights, (w + 0.01 / 3 * u).clamp(-0.4, 0.4), 1e-9)
    assert_close(layer.updates[0], 0.9 * u, 1e-9)
    assert_close(layer.biases, b + 0.01 / 3 * 2 * db, 1e-9)
    assert_close(layer.scales, scales + 0.01 / 3 * 2 * dscales, 1e-9)
    w = torch.tensor(layer.weights.to_host())
    layer.update(3, rate=0.01, decay=0.02, adam_step=1)
    u = 0.9 * u - 0.02 * 3 * w
    assert_close(layer.weights, w + 0.01 * u / (u.abs() + 1e-7), 1e-9)
    assert not layer.updates[0].to_host().any()


def test_resnet50_gives_pytorchs_logits(handle, torch):
    from support import resnet

    network, weights = resnet.random_network()
    images = torch.randn(2, 3, 40, 56)
    ours = resnet.example()["ResNet50"](handle, weights, images.shape, False)
    ours.images.copy_from(images.numpy())
    for run in [ours] if handle.device == "cpu" else [ours, ours.graph().launch]:
        ours.logits.fill(np.nan)
        run()
        assert_close(ours.logits, network(images).numpy(), 1e-2)
    assert len(ours.steps) == 53 + 3


def test_resnet50_classifies_an_image_with_the_weights_in_a_file(device, torch, tmp_path):
    from PIL import Image
    from safetensors.numpy import save_file

    from support import resnet

    network, weights = resnet.random_network()
    save_file(weights, path := tmp_path / "weights.safetensors")
    Image.radial_gradient("L").resize((300, 260)).save(image := tmp_path / "image.png")
    output = run_example("resnet50.py", device, path, image, *["--graph"] * (device != "cpu"))
    logits = network(torch.tensor(resnet.example()["read_image"](image)).float()[None])[0]
    assert logits[int(output.split()[-5])] >= 0.99 * logits.max()
