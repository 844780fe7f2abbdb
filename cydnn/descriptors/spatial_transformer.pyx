"""`SpatialTransformerDescriptor`: an affine grid, sampling at its points, and their gradients."""

from cydnn._calls.resources cimport Resource

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cydnn._calls.families.spatial_transformer import (
    SpatialTransformer, grid_layout, known, theta_layout)
from cydnn._calls.generated.spatial_transformer import (
    cudnnSpatialTfGridGeneratorBackward, cudnnSpatialTfGridGeneratorForward,
    cudnnSpatialTfSamplerBackward, cudnnSpatialTfSamplerForward)
from cydnn._calls.options import DataTypeLike
from cydnn.descriptors.tensor import TensorDescriptor
from cydnn.typing import Buffer, IntsLike

if TYPE_CHECKING:
    from cydnn import Handle


cdef class SpatialTransformerDescriptor(Resource):
    """Resampling of images x (N, C, any height, any width) into y of `shape` (N, C, H, W).

    A grid (N, H, W, 2) holds for each pixel of y a point (u, v) of x. u runs across and v down, from
    -1 at the centre of the first pixel to 1 at the centre of the last. `grid_forward` makes the grid
    of an affine map, and `forward` samples x at any grid. With no shape, the descriptor is not set.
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
        cudnnSpatialTfGridGeneratorForward(handle, self, theta, grid)

    def grid_backward(self, handle: Handle, dgrid: Buffer, dtheta: Buffer) -> None:
        """dtheta = the gradient of sum(grid * dgrid) by theta."""
        cudnnSpatialTfGridGeneratorBackward(handle, self, dgrid, dtheta)

    def forward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, grid: Buffer,
                y_desc: TensorDescriptor, y: Buffer, *, alpha: float = 1.0, beta: float = 0.0) -> None:
        """y = alpha * (x at the grid's points, bilinearly, with zeros around it) + beta * y."""
        cudnnSpatialTfSamplerForward(handle, self, alpha, x_desc, x, grid, beta, y_desc, y)

    def backward(self, handle: Handle, x_desc: TensorDescriptor, x: Buffer, grid: Buffer,
                 dy_desc: TensorDescriptor, dy: Buffer, dx_desc: TensorDescriptor, dx: Buffer,
                 dgrid: Buffer, *, alpha: float = 1.0, beta: float = 0.0, grid_alpha: float = 1.0,
                 grid_beta: float = 0.0) -> None:
        """The gradients of sum(y * dy) by x and by the grid.

        dx = alpha * gradient + beta * dx, and dgrid = grid_alpha * gradient + grid_beta * dgrid.
        """
        cudnnSpatialTfSamplerBackward(handle, self, alpha, x_desc, x, beta, dx_desc, dx, grid_alpha,
                                      dy_desc, dy, grid, grid_beta, dgrid)
