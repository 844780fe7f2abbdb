from cydnn.runtime.memory cimport View

cdef int find_shortcut(object torch) except -1
cdef int check_tensor(object tensor, View* view) except -1
