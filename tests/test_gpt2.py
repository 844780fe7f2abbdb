"""The GPT-2 example, with its cache and its graph, gives what PyTorch does on the whole text."""

import runpy

import numpy as np
import pytest

from support import ROOT, assert_close

WIDTH, BLOCKS, WORDS, CONTEXT = 128, 2, 101, 64


@pytest.fixture
def model_class():
    pytest.importorskip("safetensors")
    return runpy.run_path(ROOT / "docs" / "examples" / "gpt2.py")["GPT2"]


@pytest.fixture
def weights(rng):
    made = {
        "wte.weight": rng.normal(size=(WORDS, WIDTH)),
        "wpe.weight": rng.normal(size=(CONTEXT, WIDTH)),
    }
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    norms = ["ln_f"]
    for block in range(BLOCKS):
        norms += [f"h.{block}.ln_1", f"h.{block}.ln_2"]
        for name, (inputs, outputs) in sizes.items():
            shape = inputs * WIDTH, outputs * WIDTH
            made[f"h.{block}.{name}.weight"] = rng.normal(0, 1.5 / shape[0] ** 0.5, shape)
            made[f"h.{block}.{name}.bias"] = rng.normal(0, 0.2, shape[1])
    for name in norms:
        made[f"{name}.weight"], made[f"{name}.bias"] = rng.normal(size=(2, WIDTH)) * [[1], [0.2]]
    return {name: values.astype(np.float16) for name, values in made.items()}


def logits_by_pytorch(torch, weights, tokens):
    T, w = torch.nn.functional, {name: torch.tensor(x).double() for name, x in weights.items()}

    def norm(name, x):
        return T.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{block}" for block in range(BLOCKS)):
        qkv = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)).reshape(len(x), 3, -1, 64)
        heads = T.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), is_causal=True)
        x = x + linear(f"{h}.attn.c_proj", heads.transpose(0, 1).flatten(1))
        hidden = T.gelu(linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x)), approximate="tanh")
        x = x + linear(f"{h}.mlp.c_proj", hidden)
    return (norm("ln_f", x) @ w["wte.weight"].T).numpy()


def test_each_steps_logits_are_pytorchs(handle, torch, model_class, weights):
    model = model_class(handle, weights, "float16")
    for prompt in [3, 99, 14, 15, 92], [7]:  # the second finds the first's keys in the cache
        steps = [(token, model.logits.to_host()[0]) for token in model.generate(prompt, 6)]
        expected = logits_by_pytorch(torch, weights, prompt + [token for token, _ in steps])
        for (token, logits), right in zip(steps, expected[len(prompt) - 1 : -1], strict=True):
            assert token == logits.argmax()
            assert_close(logits, right, 2e-2)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_text_must_fit_the_context(handle, model_class, weights):
    with pytest.raises(ValueError, match=f"may have {CONTEXT} in all"):
        next(model_class(handle, weights, "float32").generate([1, 2], CONTEXT - 1))
