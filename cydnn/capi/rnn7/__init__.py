"""cuDNN 7's RNN calls, on top of those that replaced them."""

from cydnn.capi.rnn7.passes import *  # noqa: F403
from cydnn.capi.rnn7.settings import *  # noqa: F403
from cydnn.capi.rnn7.spaces import *  # noqa: F403
