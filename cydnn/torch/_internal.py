"""What the `cydnn` command takes from this package."""

from cydnn.torch._peer import VERSION, peer_times

__all__ = ["VERSION", "peer_times"]
