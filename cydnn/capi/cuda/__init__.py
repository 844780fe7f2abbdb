"""The CUDA runtime calls that cuDNN programs use. They work on the reference device too."""

from cydnn.capi.cuda._allocations import *  # noqa: F403
from cydnn.capi.cuda._devices import *  # noqa: F403
from cydnn.capi.cuda._graphs import *  # noqa: F403
from cydnn.capi.cuda._memory import *  # noqa: F403
from cydnn.capi.cuda._peers import *  # noqa: F403
from cydnn.capi.cuda._properties import *  # noqa: F403
from cydnn.capi.cuda._rows import *  # noqa: F403
from cydnn.capi.cuda._status import *  # noqa: F403
from cydnn.capi.cuda._streams import *  # noqa: F403
