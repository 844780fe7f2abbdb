"""`AttnDescriptor`: multi-head attention and its gradients."""

cimport cython

from cydnn._calls.resources cimport Resource

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from cydnn._calls.families.attend import extents
from cydnn._calls.families.attention import (
    WEIGHT_NAMES, Attn, as_named, dropouts_of, usual_compute_type)
from cydnn._calls.generated import cudnn as c
from cydnn._calls.generated import kinds
from cydnn._calls.generated.types import cudnnMathType_t  # no-cython-lint
from cydnn._calls.manual.handle import as_handle
from cydnn._calls.options import DATA_TYPE, MATH_TYPE, DataTypeLike, MathTypeLike, as_data_type
from cydnn.descriptors.contents import from_contents
from cydnn.descriptors.seq_data import SeqDataDescriptor
from cydnn.runtime.arrays import DeviceArray, array_at, empty, zeros
from cydnn.runtime.errors import ArgumentError, ArgumentTypeError, Error, StateError
from cydnn.runtime.launch import locate
from cydnn.runtime.layouts import as_int, as_ints
from cydnn.typing import Array, Buffer, IntsLike

if TYPE_CHECKING:
    from cydnn import DropoutDescriptor, Handle, Workspace


@cython.final
cdef class AttnReserve:
    """What a training pass leaves for the backward passes. `buffer` is cuDNN's reserve space."""

    cdef readonly object buffer
    cdef object descriptor, sizes
    cdef tuple problem, window
    cdef bint has_data_gradients
    buffer: DeviceArray | Any


cdef class AttnDescriptor(Resource):
    """Attention of queries q on keys k and values v. For each head h, with the keys that q sees:

        p = softmax(scale * (Wk[h] k + bk[h]) . (Wq[h] q + bq[h]))
        out = residuals + bo + sum over h of  Wo[h] (sum over the keys of  p * (Wv[h] v + bv[h]))

    cuDNN 9 deprecates these calls, and new code should use `SDPADescriptor`.

    Parameters
    ----------
    heads
        The number of heads. Without it, the descriptor is not set.
    input_sizes
        The widths of q, k and v, or one int for all.
    projection_sizes
        The rows of Wq, Wk, Wv and Wo. A 0 leaves that projection out, and with no Wo the heads lie side
        by side. The default is a transformer's: the heads share the width of q, which the output has
        too.
    max_length
        The most steps of the queries and of the keys: one int, or two. It must be given.
    max_batch, max_beams
        The most entries in a batch, which must be given, and the most beams in each.
    scale
        The factor of the scores, by default 1 / sqrt(a head's width).
    bias
        Whether the projections have biases.
    compute_type
        The type of the sums. By default it is float64 for float64, and else float32.
    attn_dropout, post_dropout
        A `DropoutDescriptor` that acts on p in training, and one that acts on the output before the
        residuals. cuDNN's gradients are wrong with the first, and with the second if there is a Wo, so
        those backward passes are refused.

    Notes
    -----
    The methods share these parameters:

    q, k, v
        The queries, keys and values as (time, batch, beam, width), each with a `SeqDataDescriptor`.
        Keys and values have one beam.
    weights
        The flat array of all weights and biases, such as `zero_weights` makes. It may be None if there
        are no projections.
    dout
        The gradient by the output.
    reserve
        For a backward pass, what `forward` returned with `training=True`.
    """

    heads = from_contents("heads")  # type: int
    max_batch = from_contents("max_batch")  # type: int
    max_beams = from_contents("max_beams")  # type: int
    scale = from_contents("scale")  # type: float
    bias = from_contents("bias")  # type: bool
    dtype = from_contents("dtype")  # type: np.dtype[Any]
    math_type = from_contents("math_type")  # type: cudnnMathType_t

    def __init__(self, heads: int | None = None, input_sizes: IntsLike | None = None,
                 projection_sizes: IntsLike | None = None, *, max_length: IntsLike | None = None,
                 max_batch: int | None = None, max_beams: int = 1, scale: float | None = None,
                 bias: bool = False, dtype: DataTypeLike = "float32",
                 compute_type: DataTypeLike | None = None, math_type: MathTypeLike = "default",
                 attn_dropout: DropoutDescriptor | None = None,
                 post_dropout: DropoutDescriptor | None = None) -> None:
        self._create()
        if heads is not None:
            AttnDescriptor.set(
                self, heads, input_sizes, projection_sizes, max_length=max_length, max_batch=max_batch,
                max_beams=max_beams, scale=scale, bias=bias, dtype=dtype, compute_type=compute_type,
                math_type=math_type, attn_dropout=attn_dropout, post_dropout=post_dropout)

    def set(self, heads: int, input_sizes: IntsLike, projection_sizes: IntsLike | None = None, *,
            max_length: IntsLike, max_batch: int, max_beams: int = 1, scale: float | None = None,
            bias: bool = False, dtype: DataTypeLike = "float32",
            compute_type: DataTypeLike | None = None, math_type: MathTypeLike = "default",
            attn_dropout: DropoutDescriptor | None = None,
            post_dropout: DropoutDescriptor | None = None) -> Self:
        """Describe another attention."""
        heads, inputs = as_int(heads, "heads"), counted(input_sizes, "input_sizes", 3)
        if projection_sizes is None:
            if heads < 1 or inputs[0] % heads:
                raise ArgumentError(f"{heads} heads cannot share a width of {inputs[0]} equally; give "
                                    f"projection_sizes")
            projection_sizes = (*[inputs[0] // heads] * 3, inputs[0])
        projections = counted(projection_sizes, "projection_sizes", 4)
        limits = (*counted(max_length, "max_length", 2), as_int(max_batch, "max_batch"),
                  as_int(max_beams, "max_beams"))
        if max(heads, *inputs, *projections, *limits) >= 1 << 31:
            raise ArgumentError("each of an attention's sizes must be below 2^31")
        if scale is None:
            scale = max(projections[0] or inputs[0], 1) ** -0.5
        elif not isinstance(scale, numbers.Real):
            raise ArgumentTypeError(f"scale must be a number, not {type(scale).__name__}")
        data_type = as_data_type(dtype)
        if compute_type is None:
            compute_type = usual_compute_type(data_type)
        attn = Attn(
            c.CUDNN_ATTN_ENABLE_PROJ_BIASES if bias else c.CUDNN_ATTN_DISABLE_PROJ_BIASES, heads, scale,
            data_type, as_data_type(compute_type), MATH_TYPE.member(math_type), *inputs, *projections,
            *limits)
        attn.check()
        attn.write(self, attn_dropout, post_dropout)
        return self

    @property
    def input_sizes(self) -> tuple[int, int, int]:
        """The widths of the queries, the keys and the values."""
        attn = self.contents
        return attn.q_size, attn.k_size, attn.v_size

    @property
    def projection_sizes(self) -> tuple[int, int, int, int]:
        """The rows of Wq, Wk, Wv and Wo, or 0 where there is none."""
        attn = self.contents
        return attn.q_proj, attn.k_proj, attn.v_proj, attn.o_proj

    @property
    def max_length(self) -> tuple[int, int]:
        """The most steps of the queries, and of the keys."""
        return self.contents.limits[:2]

    @property
    def compute_type(self) -> np.dtype[Any]:
        return np.dtype(DATA_TYPE.word(self.contents.compute_type))

    @property
    def attn_dropout(self) -> DropoutDescriptor | None:
        return c.cudnnGetAttnDescriptor(self).attnDropoutDesc

    @property
    def post_dropout(self) -> DropoutDescriptor | None:
        return c.cudnnGetAttnDescriptor(self).postDropoutDesc

    def _settings(self) -> dict[str, Any]:
        attn = self.contents
        names = ("heads", "input_sizes", "projection_sizes", "max_length", "max_batch", "max_beams",
                 "scale", "bias", "attn_dropout", "post_dropout")
        return {**{name: getattr(self, name) for name in names},
                "dtype": DATA_TYPE.word(attn.data_type), "compute_type": self.compute_type.name,
                "math_type": MATH_TYPE.word(attn.math_type)}

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        arguments = (type(self), self.contents if self.is_set else None, dropouts_of(self))
        return _rebuild, arguments, getattr(self, "__dict__", None)

    def output_shape(self, q_desc: SeqDataDescriptor) -> tuple[int, ...]:
        """(time, batch, beam, width), with the queries' first three."""
        return (*kinds.SeqData.contents_of(q_desc, "q_desc").shape[:3], self.contents.output_size)

    def output_descriptor(self, q_desc: SeqDataDescriptor) -> SeqDataDescriptor:
        """The descriptor of the output, with the queries' lengths and order of axes."""
        return SeqDataDescriptor(self.output_shape(q_desc), self.dtype, q_desc.lengths, q_desc.axes)

    def weights_size(self, handle: Handle) -> int:
        """The bytes of all weights and biases."""
        return c.cudnnGetMultiHeadAttnBuffers(handle, self).weightSizeInBytes

    def workspace_size(self, handle: Handle, *, training: bool = False) -> int:
        """The bytes of workspace for any problem within the limits.

        Parameters
        ----------
        training
            Whether it is for training, and not only for inference.
        """
        return sizes_for(handle, self, training).workSpaceSizeInBytes

    def reserve_size(self, handle: Handle) -> int:
        """The bytes of reserve space for training on any problem within the limits."""
        return c.cudnnGetMultiHeadAttnBuffers(handle, self).reserveSpaceSizeInBytes

    def zero_weights(self, handle: Handle) -> DeviceArray:
        """A flat array of zeros, for the weights or for their gradient."""
        dtype = self.dtype
        return zeros(self.weights_size(handle) // dtype.itemsize, dtype, stream=handle.stream)

    def weight_views(self, handle: Handle, weights: Array) -> dict[str, DeviceArray]:
        """A view of each weight that exists, in the array of the weights or of their gradient.

        "q_weight", "k_weight", "v_weight" and "o_weight" are (heads, out, in). "q_bias", "k_bias" and
        "v_bias" are (heads, out), and "o_bias" is (out,).
        """
        size, described, views = self.weights_size(handle), kinds.Tensor.create(), {}
        if type(weights) is int:
            raise ArgumentTypeError("weight_views needs an array; cudnnGetMultiHeadAttnWeights takes "
                                    "an address")
        for kind, name in enumerate(WEIGHT_NAMES):
            flat = c.cudnnGetMultiHeadAttnWeights(handle, self, kind, size, weights, described)
            if flat is not None:
                address, _, device = locate(flat)
                views[name] = array_at(address, as_named(name, described.contents.layout), device, flat)
        return views

    def forward(self, handle: Handle, q_desc: SeqDataDescriptor, q: Buffer, k_desc: SeqDataDescriptor,
                k: Buffer, v_desc: SeqDataDescriptor, v: Buffer, out_desc: SeqDataDescriptor,
                out: Buffer, weights: Buffer | None = None, *, residuals: Buffer | None = None,
                window: Literal["causal"] | Sequence[IntsLike] | None = None, step: int | None = None,
                training: bool = False, reserve: Buffer | None = None,
                workspace: Workspace | Buffer | None = None) -> AttnReserve | None:
        """Compute `out`. In training it returns what the backward passes need, and else None.

        Parameters
        ----------
        out
            The array that receives the result, as `output_descriptor` describes it.
        residuals
            An array laid out like `out`, which is added to it. The output must then be as wide as q.
        window
            The keys that each query sees, by default all. With "causal", query t sees keys 0 to t. With
            (low, high), it sees those from low[t] up to, but not including, high[t]; an int serves
            every t.
        step
            In inference, the only time step of the output to compute. By default all are computed.
        training
            Whether dropout acts, and the reserve is filled for the backward passes.
        reserve
            In training, an array of `reserve_size` bytes to use. By default a new one is made.
        """
        problem = describe(self, "forward", q_desc, k_desc, v_desc, out_desc)
        low, high = window_of(window, q_desc.shape[0], k_desc.shape[0])
        if step is not None and (training or as_int(step, "step") < 0):
            raise ArgumentError("step must be from 0 up, and is for inference only")
        if reserve is not None and not training:
            raise ArgumentError("a reserve is for training; pass training=True too")
        descriptor = fitted(self, problem) if training else self
        with as_handle(handle, "AttnDescriptor.forward")._locked():
            sizes = weights_size, work_size, reserve_size = sizes_for(handle, descriptor, training)
            if training and reserve is None:
                reserve = empty(reserve_size, "uint8", stream=handle.stream)
                handle._pin(reserve)
            c.cudnnMultiHeadAttnForward(
                handle, descriptor, -1 if step is None else step, low, high,
                q_desc.device_lengths(handle), k_desc.device_lengths(handle), q_desc, q, residuals,
                k_desc, k, v_desc, v, out_desc, out, weights_size, weights, work_size,
                handle._scratch(work_size, workspace), reserve_size, reserve)
        if not training:
            return None
        cdef AttnReserve kept = AttnReserve.__new__(AttnReserve)
        kept.buffer, kept.descriptor, kept.sizes = reserve, descriptor, sizes
        kept.problem, kept.window = problem, (low, high)
        return kept

    def backward_data(self, handle: Handle, dout_desc: SeqDataDescriptor, dout: Buffer,
                      q_desc: SeqDataDescriptor, q: Buffer, dq: Buffer, k_desc: SeqDataDescriptor,
                      k: Buffer, dk: Buffer, v_desc: SeqDataDescriptor, v: Buffer, dv: Buffer,
                      weights: Buffer | None, reserve: AttnReserve | None, *,
                      workspace: Workspace | Buffer | None = None) -> None:
        """dq, dk and dv = the gradients of sum(out * dout). That of the residuals is `dout` itself.

        Parameters
        ----------
        dq, dk, dv
            The arrays that receive the gradients, laid out like q, k and v.
        """
        cdef AttnReserve kept = matching(
            reserve, describe(self, "backward_data", q_desc, k_desc, v_desc, dout_desc))
        weights_size, work_size, reserve_size = kept.sizes
        with as_handle(handle, "AttnDescriptor.backward_data")._locked():
            c.cudnnMultiHeadAttnBackwardData(
                handle, kept.descriptor, *kept.window, q_desc.device_lengths(handle),
                k_desc.device_lengths(handle), dout_desc, dout, q_desc, dq, q, k_desc, dk, k, v_desc,
                dv, v, weights_size, weights, work_size, handle._scratch(work_size, workspace),
                reserve_size, kept.buffer)
        kept.has_data_gradients = True

    def backward_weights(self, handle: Handle, dout_desc: SeqDataDescriptor, dout: Buffer,
                         q_desc: SeqDataDescriptor, q: Buffer, k_desc: SeqDataDescriptor, k: Buffer,
                         v_desc: SeqDataDescriptor, v: Buffer, weights: Buffer, dweights: Buffer,
                         reserve: AttnReserve | None, *, accumulate: bool = False,
                         workspace: Workspace | Buffer | None = None) -> None:
        """dweights = the gradient of sum(out * dout). Call `backward_data` first.

        Parameters
        ----------
        dweights
            The flat array that receives the gradient, laid out like `weights`.
        accumulate
            Whether to add to `dweights`, and not overwrite it.
        """
        cdef AttnReserve kept = matching(
            reserve, describe(self, "backward_weights", q_desc, k_desc, v_desc, dout_desc))
        if not kept.has_data_gradients:
            raise StateError("backward_weights reads what backward_data leaves in the reserve; call "
                             "that first")
        weights_size, work_size, reserve_size = kept.sizes
        mode = c.CUDNN_WGRAD_MODE_ADD if accumulate else c.CUDNN_WGRAD_MODE_SET
        with as_handle(handle, "AttnDescriptor.backward_weights")._locked():
            c.cudnnMultiHeadAttnBackwardWeights(
                handle, kept.descriptor, mode, q_desc, q, k_desc, k, v_desc, v, dout_desc, dout,
                weights_size, weights, dweights, work_size, handle._scratch(work_size, workspace),
                reserve_size, kept.buffer)


cdef tuple counted(values, str name, int count):
    ints = as_ints(values, name, count)
    if len(ints) != count:
        raise ArgumentError(f"{name} must be one int or {count}, not {len(ints)}")
    return ints


cdef object sizes_for(handle, descriptor, training):
    return c.cudnnGetMultiHeadAttnBuffers(handle, descriptor, ... if training else None)


cdef tuple describe(attn, str method, q_desc, k_desc, v_desc, out_desc):
    """The contents of the five descriptors."""
    contents_of = kinds.SeqData.contents_of
    try:
        return (attn.contents, contents_of(q_desc, "q_desc"), contents_of(k_desc, "k_desc"),
                contents_of(v_desc, "v_desc"), contents_of(out_desc, "the output's descriptor"))
    except Error as error:
        raise error._within(f"AttnDescriptor.{method}") from None


cdef tuple window_of(window, int steps, int key_steps):
    if window is None:
        return (0,) * steps, (key_steps,) * steps
    if isinstance(window, str) and window == "causal":
        return (0,) * steps, tuple(range(1, steps + 1))
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ArgumentError(f"window must be None, 'causal' or (low, high), not {window!r:.80}")
    return counted(window[0], "the window's low", steps), counted(window[1], "the window's high", steps)


cdef object fitted(descriptor, tuple problem):
    """A copy whose limits are the problem's sizes: see `check_full`. Its reserve is smaller too."""
    attn = problem[0]
    q_steps, k_steps, batch, beams = map(min, extents(problem[1], problem[2]), attn.limits)
    exact = attn._replace(max_q_length=q_steps, max_kv_length=k_steps, max_batch=batch, max_beams=beams)
    return _rebuild(AttnDescriptor, exact, dropouts_of(descriptor))


cdef AttnReserve matching(reserve, tuple problem):
    if type(reserve) is not AttnReserve:
        raise ArgumentTypeError(
            f"reserve must be what forward(training=True) returned, not {type(reserve).__name__}")
    if (<AttnReserve> reserve).problem != problem:
        raise ArgumentError("the descriptors differ from those of the forward pass that made `reserve`")
    return reserve


def _rebuild(cls: Any, contents: Any, dropouts: tuple[Any, Any]) -> Any:
    descriptor = cls.__new__(cls)
    descriptor._create()
    if contents is not None:
        contents.write(descriptor, *dropouts)
    return descriptor
