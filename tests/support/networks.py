"""Small networks in PyTorch, to export and to profile, and their work as PyTorch counts it."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cydnn.cli.kinds import KINDS


class Block(nn.Module):
    """A transformer's, with 3 heads of 16. `fused` chooses PyTorch's attention or plain products."""

    def __init__(self, fused, causal=False):
        super().__init__()
        self.fused, self.causal = fused, causal
        self.first, self.second = nn.LayerNorm(48), nn.LayerNorm(48)
        self.qkv, self.out = nn.Linear(48, 144), nn.Linear(48, 48)
        self.mlp = nn.Sequential(nn.Linear(48, 80), nn.GELU(), nn.Linear(80, 48, bias=False))

    def forward(self, x):
        batch, tokens, _ = x.shape
        parts = self.qkv(self.first(x)).split(48, -1)
        q, k, v = (part.reshape(batch, tokens, 3, 16).transpose(1, 2) for part in parts)
        if self.fused:
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        else:
            scores = q @ k.transpose(-1, -2) / 4
            if self.causal:
                hidden = torch.ones(tokens, tokens).triu(1) == 1
                scores = scores.masked_fill(hidden, -torch.inf)
            y = scores.softmax(-1) @ v
        x = x + self.out(y.transpose(1, 2).reshape(batch, tokens, 48))
        return x + self.mlp(self.second(x))


class ViT(nn.Module):
    """On images of 32 x 40, it has 21 tokens."""

    def __init__(self, causal=False):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 48, 8, 8), nn.Parameter(torch.randn(1, 1, 48))
        self.blocks = nn.Sequential(Block(True, causal), Block(False, causal))
        self.head = nn.Linear(48, 10)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        return self.head(self.blocks(x)[:, 0])


def counted_flops(step):
    """By PyTorch's counter, which knows attention on the CPU only as plain products."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def listed_flops(listing):
    """Of all the problems that were read."""
    total = 0
    for record in listing.records:
        kind = KINDS[record["kind"]]
        fields = {name: value for name, value in record.items() if name in kind.fields}
        total += record["count"] * kind.make(**fields).flops
    return total


def of_kind(listing, kind):
    """The listing with only the problems of one kind."""
    return listing._replace(records=[record for record in listing.records if record["kind"] == kind])
