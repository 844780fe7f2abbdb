"""One call on arrays, with the descriptors, the output, the plan and the workspace found behind it.

Names and arguments are PyTorch's. Inputs are any library's arrays on the device, with any strides, in
float16, bfloat16, float32 or float64.

Where their own text does not say otherwise, the names here share these parameters:

input
    The array that the function works on, which a formula may call x. A gradient takes the one that its
    forward function was given.
grad_output
    The gradient by the forward function's result, in that result's shape.
output
    The result that the forward function gave.
math_type
    With "default", "tensor_op" or "allow_conversion", float32 may run as TF32. "fma" keeps full
    precision.
deterministic
    Whether to use only ways that give the same bits on every run.
eps
    A small number under the root of a normalisation, which keeps it away from 0.
out
    The array that receives the first result, and is returned. It may have any strides, and may overlap
    an input. By default it is a new `DeviceArray` in the input's memory format.
handle
    The `Handle` on whose stream the work runs. By default it is the thread's own, which follows the
    arrays' stream.
"""

from cydnn.functional._activation import (
    clipped_relu,
    clipped_relu_backward,
    elu,
    elu_backward,
    relu,
    relu6,
    relu6_backward,
    relu_backward,
    sigmoid,
    sigmoid_backward,
    silu,
    silu_backward,
    tanh,
    tanh_backward,
)
from cydnn.functional._attention import (
    AttentionState,
    scaled_dot_product_attention,
    scaled_dot_product_attention_backward,
)
from cydnn.functional._convolution import (
    conv,
    conv_backward_bias,
    conv_backward_input,
    conv_backward_weight,
    conv_transpose,
    conv_transpose_backward_input,
    conv_transpose_backward_weight,
)
from cydnn.functional._ctc import ctc_loss, ctc_loss_backward
from cydnn.functional._dropout import DropoutMask, dropout, dropout_backward
from cydnn.functional._lrn import local_response_norm, local_response_norm_backward
from cydnn.functional._normalization import (
    batch_norm,
    batch_norm_backward,
    batch_norm_inference_backward,
)
from cydnn.functional._pooling import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from cydnn.functional._rnn import RNNState, gru, gru_backward, lstm, lstm_backward, rnn, rnn_backward
from cydnn.functional._sample_norms import (
    group_norm,
    group_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from cydnn.functional._softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
from cydnn.ops import manual_seed

__all__ = [
    "AttentionState",
    "DropoutMask",
    "RNNState",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_inference_backward",
    "clipped_relu",
    "clipped_relu_backward",
    "conv",
    "conv_backward_bias",
    "conv_backward_input",
    "conv_backward_weight",
    "conv_transpose",
    "conv_transpose_backward_input",
    "conv_transpose_backward_weight",
    "ctc_loss",
    "ctc_loss_backward",
    "dropout",
    "dropout_backward",
    "elu",
    "elu_backward",
    "group_norm",
    "group_norm_backward",
    "gru",
    "gru_backward",
    "layer_norm",
    "layer_norm_backward",
    "local_response_norm",
    "local_response_norm_backward",
    "log_softmax",
    "log_softmax_backward",
    "lstm",
    "lstm_backward",
    "manual_seed",
    "max_pool",
    "max_pool_backward",
    "relu",
    "relu6",
    "relu6_backward",
    "relu_backward",
    "rms_norm",
    "rms_norm_backward",
    "rnn",
    "rnn_backward",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention_backward",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "tanh",
    "tanh_backward",
]
