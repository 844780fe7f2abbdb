"""The functions and classes of `cupyx.cudnn`, which CuPy 14 dropped, and the constants that they take.

Results are arrays of the caller's library: CuPy, PyTorch or cydnn.

Where their own text does not say otherwise, the names here share these parameters:

handle
    A `cydnn.Handle`, such as `get_handle` gives.
x
    The input of the layer.
y
    The result that the forward pass gave.
gy
    The gradient by that result.
dtype
    float16, bfloat16, float32 or float64.
pad
    For each spatial axis, the cells added on both sides.
stride
    For each spatial axis, the step from one window to the next.
dilation
    For each spatial axis, the step between the cells of a window. None stands for 1.
groups
    The number of bands of channels that are convolved apart.
auto_tune
    Whether to time the ways to run each new convolution, and keep the fastest.
tensor_core
    "never" keeps a convolution off tensor cores, and "auto" and "always" allow them.
deterministic
    Whether to use only ways that give the same bits on every run. It turns `auto_tune` off.
d_layout, w_layout
    The order of the axes of the data, and of the filters: `CUDNN_TENSOR_NCHW`, or `CUDNN_TENSOR_NHWC`
    if the channels are the last axis.
ksize
    The size of a pooling window on each spatial axis.
coef
    The ceiling of the clipped ReLU, or the alpha of ELU.
ops
    Which fused operations to run, as a `CUDNN_FUSED_` constant.
plan
    The `Descriptor` of a plan of fused operations.
const_pack
    The `Descriptor` of the settings that such a plan depends on.
var_pack
    The `Descriptor` of the arrays and numbers of a run of such a plan.
param_label
    The constant that names an entry of a pack, such as `CUDNN_PARAM_XDESC` or `CUDNN_PTR_XDATA`.
"""

from typing import TYPE_CHECKING

from cydnn.compat.cupyx_cudnn._constants import CONSTANTS
from cydnn.compat.cupyx_cudnn._convolution import (
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
)
from cydnn.compat.cupyx_cudnn._descriptors import (
    Descriptor,
    add_tensor,
    create_activation_descriptor,
    create_convolution_descriptor,
    create_filter_descriptor,
    create_op_tensor_descriptor,
    create_pooling_descriptor,
    create_reduce_tensor_descriptor,
    create_spatial_transformer_descriptor,
    create_tensor_descriptor,
    create_tensor_nd_descriptor,
    create_uninitialized_tensor_descriptor,
    get_data_type,
)
from cydnn.compat.cupyx_cudnn._dropout import (
    DropoutStates,
    create_dropout_descriptor,
    create_dropout_states,
    set_dropout_descriptor,
)
from cydnn.compat.cupyx_cudnn._fused_ops import (
    create_fused_ops_const_param_pack,
    create_fused_ops_plan,
    create_fused_ops_variant_param_pack,
    fused_ops_execute,
    get_fused_ops_const_param_pack_attribute,
    get_fused_ops_variant_param_pack_attribute,
    make_fused_ops_plan,
    set_fused_ops_const_param_pack_attribute,
    set_fused_ops_variant_param_pack_attribute,
)
from cydnn.compat.cupyx_cudnn._handles import (
    get_handle,
    get_max_workspace_size,
    is_tensor_core_available,
    reset_handles,
    set_max_workspace_size,
)
from cydnn.compat.cupyx_cudnn._layers import (
    activation_backward,
    activation_forward,
    ctc_loss,
    pooling_backward,
    pooling_forward,
    softmax_backward,
    softmax_forward,
)
from cydnn.compat.cupyx_cudnn._normalization import (
    batch_normalization_backward,
    batch_normalization_forward_inference,
    batch_normalization_forward_training,
    batch_normalization_forward_training_ex,
)
from cydnn.compat.cupyx_cudnn._rnn import (
    create_rnn_descriptor,
    get_rnn_lin_layer_bias_params,
    get_rnn_lin_layer_matrix_params,
    rnn_backward_data,
    rnn_backward_data_ex,
    rnn_backward_weights,
    rnn_backward_weights_ex,
    rnn_forward_inference,
    rnn_forward_inference_ex,
    rnn_forward_training,
    rnn_forward_training_ex,
)

__all__ = [
    "convolution_backward_data", "convolution_backward_filter", "convolution_forward",
    "Descriptor", "add_tensor", "create_activation_descriptor", "create_convolution_descriptor",
    "create_filter_descriptor", "create_op_tensor_descriptor", "create_pooling_descriptor",
    "create_reduce_tensor_descriptor", "create_spatial_transformer_descriptor",
    "create_tensor_descriptor", "create_tensor_nd_descriptor",
    "create_uninitialized_tensor_descriptor", "get_data_type",
    "DropoutStates", "create_dropout_descriptor", "create_dropout_states", "set_dropout_descriptor",
    "create_fused_ops_const_param_pack", "create_fused_ops_plan",
    "create_fused_ops_variant_param_pack", "fused_ops_execute",
    "get_fused_ops_const_param_pack_attribute", "get_fused_ops_variant_param_pack_attribute",
    "make_fused_ops_plan", "set_fused_ops_const_param_pack_attribute",
    "set_fused_ops_variant_param_pack_attribute",
    "get_handle", "get_max_workspace_size", "is_tensor_core_available", "reset_handles",
    "set_max_workspace_size",
    "activation_backward", "activation_forward", "ctc_loss", "pooling_backward", "pooling_forward",
    "softmax_backward", "softmax_forward",
    "batch_normalization_backward", "batch_normalization_forward_inference",
    "batch_normalization_forward_training", "batch_normalization_forward_training_ex",
    "create_rnn_descriptor", "get_rnn_lin_layer_bias_params", "get_rnn_lin_layer_matrix_params",
    "rnn_backward_data", "rnn_backward_data_ex", "rnn_backward_weights", "rnn_backward_weights_ex",
    "rnn_forward_inference", "rnn_forward_inference_ex", "rnn_forward_training",
    "rnn_forward_training_ex",
]  # fmt: skip

if TYPE_CHECKING:
    from cydnn._calls.generated.types import *  # noqa: F403
else:
    globals().update(CONSTANTS)
    __all__ += CONSTANTS
