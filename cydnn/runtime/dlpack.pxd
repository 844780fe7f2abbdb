# The structs of the DLPack standard, version 1.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3
    DL_CUDA_MANAGED = 13
    DL_READ_ONLY = 1
    DL_IS_COPIED = 2

cdef struct Tensor:
    void* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

cdef struct Managed:
    Tensor tensor
    void* context
    void (*deleter)(Managed*) noexcept nogil

cdef struct Versioned:
    uint32_t major, minor
    void* context
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    Tensor tensor

cdef struct ExchangeTable:
    uint32_t major, minor
    ExchangeTable* previous
    void* unused[3]
    int (*borrow)(void* array, Tensor* out) noexcept
    int (*current_stream)(int32_t device_type, int32_t device_id, void** out) noexcept
