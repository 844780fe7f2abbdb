"""The families of problems. Each is a module whose `draw(problem)` fills in a `Problem`."""

from typing import NamedTuple


class Family(NamedTuple):
    module: str
    share: float  # of all cases
    searched: float = 0  # the share of its problems that run by every row of a search
    listed: float = 0  # the share of the others that run by some more ways than the default


FAMILIES = {
    "convolution": Family("campaign.convolutions", share=0.34, searched=0.05, listed=1),
    "fusion": Family("campaign.fusions", share=0.24, searched=0.03, listed=1),
    "rare": Family("campaign.rare", share=0.02),
    "graph": Family("campaign.graphs", share=0.06, searched=0.02, listed=0.15),
    "batch_norm": Family("campaign.batch_norms", share=0.04),
    "product": Family("campaign.products", share=0.05, searched=0.03, listed=0.5),
    "attention": Family("campaign.attention", share=0.04, searched=0.03, listed=0.15),
    "norm": Family("campaign.norms", share=0.03, searched=0.03, listed=0.5),
    "functional": Family("campaign.functions", share=0.18),
}
