"""The functions and enums of cuBLAS and cuBLASLt. Matrices are column-major, as in C."""

from cydnn._calls.blas import BlasHandle
from cydnn._calls.generated.cublas import *  # noqa: F403
from cydnn._calls.generated.types import cudaDataType
from cydnn._calls.manual.lt import cublasLtMatmulAlgo_t as cublasLtMatmulAlgo_t
from cydnn._calls.manual.lt import cublasLtMatmulHeuristicResult_t as cublasLtMatmulHeuristicResult_t

# The release whose headers the tables follow. `cublasGetVersion` gives the loaded one.
CUBLAS_VER_MAJOR, CUBLAS_VER_MINOR, CUBLAS_VER_PATCH = 13, 11, 0
CUBLAS_VERSION = 10000 * CUBLAS_VER_MAJOR + 100 * CUBLAS_VER_MINOR + CUBLAS_VER_PATCH

cublasHandle_t = BlasHandle
cudaDataType_t = cublasDataType_t = cudaDataType
