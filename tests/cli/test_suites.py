import pytest

from cydnn.cli.suites import BATCH, SUITES
from cydnn.cli.workload import collect


# torchvision's tables give each network's multiply-adds an image, in billions, classifier included.
@pytest.mark.parametrize(
    ("name", "layers", "classifier", "published"),
    [
        ("resnet50", 53, 2048 * 1000, 4.089),
        ("vgg16", 13, (512 * 7 * 7 + 4096 + 1000) * 4096, 15.470),
        ("mobilenet", 52, 1280 * 1000, 0.301),
    ],
)
def test_a_network_has_its_published_multiply_adds(name, layers, classifier, published):
    entries = collect(SUITES[name](), {})
    multiply_adds = sum(entry.count * entry.problem.flops for entry in entries) / 2 / BATCH
    assert round((multiply_adds + classifier) / 1e9, 3) == published
    assert sum(entry.count for entry in entries) == layers
    assert len({request.name for request in SUITES[name]()}) == layers


def test_repeated_layers_are_counted_under_the_first_name():
    counts = {entry.name: entry.count for entry in collect(SUITES["resnet50"](), {})}
    assert (len(counts), counts["conv1"], counts["layer3.1.conv2"]) == (23, 1, 5)


def test_deepbench_has_94_shapes_with_width_before_height():
    entries = collect(SUITES["deepbench"](), {})
    assert (sum(entry.count for entry in entries), len(entries)) == (94, 90)
    assert (entries[0].fields["input"], entries[0].fields["filter"]) == (
        (4, 1, 161, 700),
        (32, 1, 5, 20),
    )


def test_deepbench_has_53_rnns():
    entries = collect(SUITES["deepbench-rnn"](), {})
    assert len(entries) == 53
    assert {entry.fields["cell"] for entry in entries} == {"relu", "lstm", "gru"}


def test_the_hard_layers_come_in_each_direction_that_training_needs():
    entries = collect(SUITES["hard"](), {})
    directions = [entry.problem.direction for entry in entries if entry.name == "ViT patches"]
    assert directions == ["forward", "backward_filter"]
    assert (len(entries), {entry.fields["dtype"] for entry in entries}) == (54, {"bfloat16"})
    assert {entry.count for entry in collect(SUITES["hard"](), {"direction": ["all"]})} == {1}


# Each model's published count of parameters, and those of them outside its blocks' matrices.
@pytest.mark.parametrize(
    ("model", "published", "others"),
    [
        ("GPT-2", 124e6, (50257 + 1024) * 768),
        ("Llama-3-8B", 8.03e9, 2 * 128256 * 4096),
        ("ViT-B/16", 86.6e6, (768 + 197 + 1000) * 768),
        ("DiT-XL/2", 675e6, (28 * 6 + 2 + 1) * 1152 * 1152 + (1001 + 256 + 256) * 1152),
    ],
)
def test_a_transformer_has_its_published_parameters(model, published, others):
    entries = collect((r for r in SUITES["transformers"]() if r.name.startswith(model)), {})
    weights = sum(e.count * e.problem.n * e.problem.k for e in entries if e.kind == "gemm")
    assert weights + others == pytest.approx(published, rel=0.005)
    counts = {entry.kind: entry.count for entry in entries}
    assert counts["normalization"] == 2 * counts["attention"]


def test_the_transformers_come_in_every_direction():
    entries = collect(SUITES["transformers"](), {"direction": ["all"]})
    norms = [entry.problem for entry in entries if entry.kind == "normalization"]
    assert [problem.direction for problem in norms] == ["forward", "backward"] * 4
    assert {entry.fields["dtype"] for entry in entries} == {"bfloat16"}
