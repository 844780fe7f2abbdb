from cydnn._calls.extents cimport Snapshot
from cydnn._calls.handles cimport HandleBase
from cydnn.runtime.arrays cimport DeviceArray
from cydnn.runtime.memory cimport View


cdef Snapshot snapshot_for(View* view)
cdef tuple read_operands(str function, object handle, tuple names, tuple arrays)
cdef DeviceArray new_result(HandleBase handle, Snapshot snapshot)
