"""The functions and classes of `cupyx.cudnn`, which CuPy 14 dropped, and the constants that they take.

Results are arrays of the caller's library: CuPy, PyTorch or cydnn.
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
