"""GPT-2 continues a text with its likeliest tokens. On a GPU, each step is one launch of a CUDA graph.

    python gpt2.py model.safetensors tokenizer.json "Some text" [--tokens 30] [--dtype float16]

The files are those of Hugging Face's GPT-2, of any size. It needs the packages safetensors and
tokenizers.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import cydnn
from cydnn import DeviceArray, blas, ops
from cydnn import functional as F

HEAD_SIZE = 64


class GPT2:
    """The model, and the keys and values of the `length` tokens that it has read."""

    def __init__(self, handle: cydnn.Handle, weights: Mapping[str, Any], dtype: str) -> None:
        self.handle, self.attention = handle, cydnn.SDPADescriptor(causal="bottom_right")
        self.weights = {
            name.removeprefix("transformer."): cydnn.to_device(values, dtype)
            for name, values in weights.items()
        }
        self.context, self.width = self.weights["wpe.weight"].shape
        blocks = sum(name.endswith("ln_1.weight") for name in weights)
        self.caches = [cydnn.zeros((self.context, 2 * self.width), dtype) for _ in range(blocks)]
        self.attended = cydnn.zeros((self.context, self.width), dtype)
        # All that changes from step to step is on the device, so that one graph serves every step.
        self.length, self.token = cydnn.zeros(1, "int32"), cydnn.zeros(1, "int64")
        self.logits = cydnn.zeros((1, len(self.weights["wte.weight"])), dtype)
        self.counting = cydnn.to_device(np.arange(self.context))

    def read(self, tokens: DeviceArray) -> None:
        """Add tokens to the cache. Leaves the `logits` of the next, and the likeliest as `token`."""
        handle, embeddings = self.handle, self.weights["wte.weight"]
        positions = ops.add(self.counting[: len(tokens)], self.length, handle=handle)
        ops.add(self.length, len(tokens), out=self.length, handle=handle)
        x = ops.embedding(tokens, embeddings, handle=handle)
        places = ops.embedding(positions, self.weights["wpe.weight"], handle=handle)
        ops.add(x, places, out=x, handle=handle)
        for block, cache in enumerate(self.caches):
            name = f"h.{block}"
            qkv = self.linear(f"{name}.attn.c_attn", self.norm(f"{name}.ln_1", x))
            self.linear(f"{name}.attn.c_proj", self.attend(qkv, cache, positions), beta=1, out=x)
            hidden = self.linear(
                f"{name}.mlp.c_fc", self.norm(f"{name}.ln_2", x), activation="gelu_tanh"
            )
            self.linear(f"{name}.mlp.c_proj", hidden, beta=1, out=x)
        blas.matmul(
            self.norm("ln_f", x[-1:]), embeddings.transpose(1, 0), out=self.logits, handle=handle
        )
        ops.argmax(self.logits, axis=1, out=self.token, handle=handle)

    def norm(self, name: str, x: DeviceArray) -> DeviceArray:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, self.width, weight, bias, handle=self.handle)

    def linear(self, name: str, x: DeviceArray, **options: Any) -> DeviceArray:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        y: DeviceArray = blas.matmul(x, weight, bias=bias, handle=self.handle, **options)
        return y

    def attend(self, qkv: DeviceArray, cache: DeviceArray, positions: DeviceArray) -> DeviceArray:
        handle, width = self.handle, self.width
        ops.put_along_axis(cache, positions[:, None], qkv[:, width:], axis=0, handle=handle)
        output = self.attended[: len(qkv)]
        q, k, v, o = map(by_head, (qkv[:, :width], cache[:, :width], cache[:, width:], output))
        self.attention.forward(handle, q, k, v, o, key_lengths=self.length)
        return output

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The `count` tokens that follow."""
        if not prompt or len(prompt) + count > self.context:
            raise ValueError(f"the prompt needs a token, and the text may have {self.context} in all")
        self.length.fill(0)
        graph = None
        for step in range(count):
            if step == 0:
                self.read(cydnn.to_device(prompt, "int64"))
            elif step == 1 or self.handle.device == "cpu":
                self.read(self.token)  # which builds the plans for one token
            else:
                if graph is None:
                    with self.handle.capture() as graph:
                        self.read(self.token)
                graph.launch()
            yield int(self.token.to_host()[0])


def by_head(rows: DeviceArray) -> DeviceArray:
    """A view of (tokens, width) as (1, heads, tokens, HEAD_SIZE)."""
    return rows.reshape(1, len(rows), -1, HEAD_SIZE).transpose(0, 2, 1, 3)


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Continue a text with GPT-2.")
    parser.add_argument("weights", help="a safetensors file")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=30, help="how many to add")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(arguments.tokenizer)
    model = GPT2(cydnn.Handle(), load_file(arguments.weights), arguments.dtype)
    prompt = tokenizer.encode(arguments.prompt).ids
    print(tokenizer.decode([*prompt, *model.generate(prompt, arguments.tokens)]))


if __name__ == "__main__":
    main()
