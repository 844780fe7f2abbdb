"""What the layers above use of `ops`, beyond its public names."""

from cydnn.ops._pooling import maxima
from cydnn.ops._random import DEFAULT

__all__ = ["DEFAULT", "maxima"]
