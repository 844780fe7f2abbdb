// The calls that host_time.py makes through cydnn: from C, and through the least binding there can be.
#include <Python.h>
#include <cudnn.h>
#include <time.h>

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

static const float one = 1, zero = 0;

static cudnnStatus_t backward_bias(void* const* a) {
    return cudnnConvolutionBackwardBias(a[0], &one, a[1], a[2], &zero, a[3], a[4]);
}

static cudnnStatus_t forward(void* const* a) {
    return cudnnConvolutionForward(a[0], &one, a[1], a[2], a[3], a[4], a[5], (size_t)a[6], a[7],
                                   (size_t)a[8], &zero, a[9], a[10]);
}

static cudnnStatus_t execute(void* const* a) { return cudnnBackendExecute(a[0], a[1], a[2]); }

// Each Python function takes a count and then the call's arguments, all as ints, and checks nothing.
// With a count, it gives the seconds that so many calls take. With 0 it is a binding: it makes one call,
// and releases the GIL around it.
#define DEFINE(call)                                                                     \
    static PyObject* run_##call(PyObject* self, PyObject* const* given, Py_ssize_t n) {  \
        const long count = PyLong_AsLong(given[0]);                                      \
        void* a[16];                                                                     \
        int failed = 0;                                                                  \
        for (int i = 1; i < n; ++i) a[i - 1] = PyLong_AsVoidPtr(given[i]);               \
        if (!count) {                                                                    \
            Py_BEGIN_ALLOW_THREADS failed = call(a);                                     \
            Py_END_ALLOW_THREADS                                                         \
            return failed ? failure() : Py_NewRef(Py_None);                              \
        }                                                                                \
        const double began = now();                                                      \
        for (long i = 0; i < count; ++i) failed |= call(a);                              \
        return failed ? failure() : PyFloat_FromDouble(now() - began);                   \
    }

static PyObject* failure(void) { return PyErr_Format(PyExc_RuntimeError, "cuDNN refused the call"); }

DEFINE(backward_bias)
DEFINE(forward)
DEFINE(execute)

static PyMethodDef functions[] = {{"backward_bias", (PyCFunction)run_backward_bias, METH_FASTCALL},
                                  {"forward", (PyCFunction)run_forward, METH_FASTCALL},
                                  {"execute", (PyCFunction)run_execute, METH_FASTCALL},
                                  {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "peer", NULL, -1, functions};

PyMODINIT_FUNC PyInit_peer(void) { return PyModule_Create(&module); }
