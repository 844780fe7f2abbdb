cdef enum:  # CUDA's two default streams, as the driver and DLPack both number them
    LEGACY = 1
    PER_THREAD = 2
