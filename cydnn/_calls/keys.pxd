cdef object key_of(object setting)
