"""`SpatialTransformerDescriptor`: an affine grid, sampling at its points, and their gradients."""

from cydnn._calls.resources cimport Resource

from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cydnn._calls.families import spatial_transformer as limits
from cydnn._calls.families.spatial_transformer import (
    SpatialTransformer, grid_layout, known, theta_layout)
from cydnn._calls.generated import kinds
from cydnn._calls.generated.spatial_transformer import (
    cudnnSpatialTfGridGeneratorBackward, cudnnSpatialTfGridGeneratorForward,
    cudnnSpatialTfSamplerBackward, cudnnSpatialTfSamplerForward)
from cydnn._calls.options import DataTypeLike
from cydnn.descriptors.pieces import Held, runs_of, with_views
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.typing import Buffer, IntsLike

if TYPE_CHECKING:
    from cydnn import Handle


cdef class SpatialTransformerDescriptor(Resource):
    """Resampling of images x (N, C, any height, any width) into y of `shape` (N, C, H, W).

    A grid (N, H, W, 2) holds for each pixel of y a point (u, v) of x. u runs across and v down, from -1
    at the centre of the first pixel to 1 at the centre of the last. `grid_forward` makes the grid of an
    affine map, and `forward` samples x at any grid.

    Parameters
    ----------
    shape
        The shape (N, C, H, W) of y. Without it, the descriptor is not set.

    Notes
    -----
    The methods share these parameters:

    theta, dtheta
        The affine map of each image, as packed (N, 2, 3), and the gradient by it.
    grid, dgrid
        The points, as packed (N, H, W, 2), and the gradient by them.
    """

    def __init__(self, shape: IntsLike | None = None, dtype: DataTypeLike = "float32") -> None:
        self._create(None if shape is None else SpatialTransformer.of(shape, dtype))

    def set(self, shape: IntsLike, dtype: DataTypeLike = "float32") -> Self:
        """Describe another output."""
        SpatialTransformer.of(shape, dtype).write(self)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of y."""
        return known(self.contents).shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return known(self.contents).dtype

    @property
    def theta_shape(self) -> tuple[int, ...]:
        """(N, 2, 3)."""
        return theta_layout(self.contents).shape

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """(N, H, W, 2)."""
        return grid_layout(self.contents).shape

    def _settings(self) -> dict[str, Any]:
        return {} if self.contents is None else {"shape": self.shape, "dtype": self.dtype.name}

    def output_descriptor(self) -> TensorDescriptor:
        """The descriptor of y, packed as NCHW."""
        return TensorDescriptor(self.shape, self.dtype)

    def grid_forward(self, handle: Handle, theta: Buffer, grid: Buffer) -> None:
        """grid[n, i, j] = theta[n] @ (u[j], v[i], 1), where u and v run evenly from -1 to 1."""
        if not has_too_many(self):
            cudnnSpatialTfGridGeneratorForward(handle, self, theta, grid)
            return
        held = {"theta": Held(theta, theta_layout(self.contents)),
                "grid": Held(grid, grid_layout(self.contents), written=True)}
        in_parts(self, "grid_forward", handle, held, {}, {})

    def grid_backward(self, handle: Handle, dgrid: Buffer, dtheta: Buffer) -> None:
        """dtheta = the gradient of sum(grid * dgrid) by theta."""
        if not has_too_many(self):
            cudnnSpatialTfGridGeneratorBackward(handle, self, dgrid, dtheta)
            return
        held = {"dgrid": Held(dgrid, grid_layout(self.contents)),
                "dtheta": Held(dtheta, theta_layout(self.contents), written=True)}
        in_parts(self, "grid_backward", handle, held, {}, {})

    def forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, grid: Buffer,
                y_desc: TensorDescriptor, y: Buffer, *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * (x at the grid's points, bilinearly, with zeros around it) + beta * y."""
        if not has_too_many(self):
            cudnnSpatialTfSamplerForward(handle, self, alpha, x_desc, x, grid, beta, y_desc, y)
            return
        tensors = contents_of({"x": x_desc, "y": y_desc})
        self.contents.check(**tensors)
        held = {"x": Held(x, tensors["x"].layout), "grid": Held(grid, grid_layout(self.contents)),
                "y": Held(y, tensors["y"].layout, written=True)}
        in_parts(self, "forward", handle, held, tensors, {"alpha": alpha, "beta": beta})

    def backward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, grid: Buffer,
                 dy_desc: TensorDescriptor, dy: Buffer, dx_desc: TensorDescriptor, dx: Buffer,
                 dgrid: Buffer, *, alpha: float = 1.0, beta: float = 0.0, grid_alpha: float = 1.0,
                 grid_beta: float = 0.0) -> None:
        """The gradients of sum(y * dy) by x and by the grid.

        Parameters
        ----------
        grid_alpha, grid_beta
            They blend the result into `dgrid`, as `alpha` and `beta` do for dx.
        """
        if not has_too_many(self):
            cudnnSpatialTfSamplerBackward(handle, self, alpha, x_desc, x, beta, dx_desc, dx, grid_alpha,
                                          dy_desc, dy, grid, grid_beta, dgrid)
            return
        tensors = contents_of({"x": x_desc, "dx": dx_desc, "dy": dy_desc})
        points = grid_layout(self.contents)
        self.contents.check_backward(**tensors)
        held = {"x": Held(x, tensors["x"].layout), "grid": Held(grid, points),
                "dy": Held(dy, tensors["dy"].layout),
                "dx": Held(dx, tensors["dx"].layout, written=True),
                "dgrid": Held(dgrid, points, written=True)}
        scalars = {"alpha": alpha, "beta": beta, "grid_alpha": grid_alpha, "grid_beta": grid_beta}
        in_parts(self, "backward", handle, held, tensors, scalars)


cdef bint has_too_many(Resource descriptor) except -1:
    """Whether it has more images than cuDNN takes. For one that is not set, the C call says so."""
    return descriptor.snapshot is not None and descriptor.snapshot.value.shape[0] > limits.MAX_IMAGES


cdef dict contents_of(dict descriptors):
    return {name: kinds.Tensor.contents_of(each, f"{name}_desc") for name, each in descriptors.items()}


cdef int in_parts(descriptor, str method, handle, dict held, dict tensors, dict scalars) except -1:
    """Call a method on each part of the batch. Some of its arrays have the descriptors `tensors`."""
    work = partial(_each_part, descriptor.contents, method, handle, list(held), tensors, scalars)
    with_views(f"SpatialTransformerDescriptor.{method}", handle, work, held, apart=True)
    return 0


def _each_part(whole: Any, method: str, handle: Handle, names: list[str], tensors: dict[str, Any],
               scalars: dict[str, float], *views: Any) -> None:
    for run in runs_of(whole.shape[0], limits.MAX_IMAGES):
        count = run.stop - run.start
        arguments = {name: view[run] for name, view in zip(names, views)}
        for name, tensor in tensors.items():
            arguments[f"{name}_desc"] = kinds.Tensor.create(
                tensor._replace(shape=(count, *tensor.shape[1:])))
        part = kinds.SpatialTransformer.create(whole._replace(shape=(count, *whole.shape[1:])))
        getattr(part, method)(handle, **arguments, **scalars)
