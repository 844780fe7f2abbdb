"""Broadcast and all-reduce between the ranks of a group: by NCCL, or on the reference device.

Where their own text does not say otherwise, the names here share these parameters:

timeout
    The most seconds to wait for the other ranks to join, and on the reference device for each call.
out
    An array with the type, shape and strides of x that receives the result. By default x itself does.
handle
    The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
    arrays' stream.
"""

from cydnn.collective._communicator import Communicator, unique_id
from cydnn.collective._links import GroupError
from cydnn.collective._starting import for_devices, from_environment, run

__all__ = ["Communicator", "GroupError", "for_devices", "from_environment", "run", "unique_id"]
