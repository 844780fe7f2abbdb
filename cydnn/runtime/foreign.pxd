from cydnn.runtime.memory cimport View

# The stream on which an array's own library works.
cdef struct Origin:
    void* stream
    bint known
    # The reader that last filled this in, and for which device: its arrays share one answer.
    int device
    void* reader

cdef object read(object array, View* view, Origin* origin, object stream)
