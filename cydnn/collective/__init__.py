"""Broadcast and all-reduce between the ranks of a group: by NCCL, or on the reference device."""

from cydnn.collective._communicator import Communicator, unique_id
from cydnn.collective._links import GroupError
from cydnn.collective._starting import for_devices, from_environment, run

__all__ = ["Communicator", "GroupError", "for_devices", "from_environment", "run", "unique_id"]
