"""The C API under its C names. `from cydnn.capi import *` stands for the headers of cuDNN, cuBLAS,
cuRAND and the CUDA runtime.

Inputs are as in C. Outputs on the host are returned, a failing status raises, and None is NULL.
"""

import re
from typing import TYPE_CHECKING

from cydnn.capi import cublas, cuda, cudnn, curand, elsewhere, removed
from cydnn.capi._plans import use_plans as use_plans

if TYPE_CHECKING:
    from cydnn.capi.cublas import *  # noqa: F403
    from cydnn.capi.cuda import *  # noqa: F403
    from cydnn.capi.cudnn import *  # noqa: F403
    from cydnn.capi.curand import *  # noqa: F403
    from cydnn.capi.elsewhere import *  # noqa: F403
    from cydnn.capi.removed import *  # noqa: F403
else:
    _C_NAME = re.compile(
        r"(cudnn|cuda|cublas|curand|cusparse|cusolver|nccl|library)[A-Z]"
        r"|CU(DNN|BLAS|BLASLT|DA|DART|RAND)_|M(AJ|IN)OR_VERSION|PATCH_LEVEL"
    )
    _names = {
        name: value
        for module in (cudnn, cublas, curand, removed, cuda, elsewhere)
        for name, value in vars(module).items()
        if _C_NAME.match(name)
    }
    globals().update(_names)
    __all__ = list(_names)
    __getattr__ = elsewhere.missing
