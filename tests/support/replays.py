"""What the tests of `cydnn replay` need: scripts, the calls that they make, and logs made with no GPU.

cuDNN logs a call before it looks at the handle. So a call on a NULL handle gives its real record, and
`python -m support.replays calls FUNCTION...` makes such calls.
"""

import ctypes
import json
import os
import re
import resource
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np

import cydnn
from cydnn import capi
from cydnn._calls.generated import cudnn as generated
from cydnn._calls.resources import Resource
from cydnn.runtime.launch import locate
from support import ROOT, python
from support.logs import executions

_NUMBERS = {"double": ctypes.c_double, "float": ctypes.c_float}


def _as_c(parameter, value, kept):
    if value is None or parameter.role in ("handle", "stream"):
        return None
    if isinstance(value, Resource):
        return ctypes.c_void_p(value.ptr)
    if parameter.role == "buffer":
        return ctypes.c_void_p(locate(value)[0])
    if parameter.role in ("array", "scalar", "value"):
        kept.append(np.zeros(4096, np.int32 if parameter.role == "array" else np.float32))
        kept[-1][: np.size(value)] = value
        return ctypes.c_void_p(kept[-1].ctypes.data)
    return _NUMBERS.get(parameter.type.name, ctypes.c_int64)(value)


def log_plausible_calls(names):
    from support.spoiling.calls import ENTRIES, Call

    cydnn.set_device("cpu")
    capi.cudnnGetVersion()
    library, room = ctypes.CDLL("libcudnn.so.9"), ctypes.create_string_buffer(4096)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name in names:
        arguments, kept = Call(name, 0, False).arguments, []
        values = [
            _as_c(parameter, arguments[parameter.name], kept) if parameter.is_input else room
            for parameter in ENTRIES[name].parameters
        ]
        os.write(1, f"<{name}>\n".encode())
        if not os.fork():  # some functions use the handle before they test it
            getattr(library, name)(*values)
            os._exit(0)
        os.wait()
        os.write(1, f"</{name}>\n".encode())


def as_if_it_ran(log):
    """A log of calls on a NULL handle, with a handle and without their errors."""
    log = re.sub(r"(?s)E! CuDNN.*?e! Process=.*?\n", "", log)
    return log.replace("handle: type=cudnnHandle_t; val=NULL_PTR;", "handle: type=cudnnHandle_t:")


@contextmanager
def attributes_noted(namespace):
    """Each backend descriptor gets `noted`, its attributes, when they are set through a namespace."""
    real = capi.cudnnBackendSetAttribute

    def spy(descriptor, name, c_type, count, values):
        real(descriptor, name, c_type, count, values)
        plain = [getattr(value, "noted", value) for value in values]
        vars(descriptor).setdefault("noted", {})[name.name] = c_type, plain

    with mock.patch.dict(namespace, cudnnBackendSetAttribute=spy):
        yield


def lowered_operations(name):
    """The backend's operations for a case of `support.graphs`, and the uids that need a pointer."""
    from cydnn.tuning import graph
    from support import graphs

    def keep(handle, operations, stored, constants):
        return operations, range(1, 1 + stored + len(constants))

    with mock.patch.object(graph, "LoweredGraph", keep), attributes_noted(vars(generated)):
        return graphs.build(name)[0].problem.lowered(None, 16)


def log_graphs(names):
    for name in names:
        os.write(1, f"<{name}>\n".encode())
        _, uids = lowered_operations(name)
        os.write(1, f"<pack>{len(uids)}</{name}>\n".encode())


def log_attention(settings):
    """The descriptors of cydnn's own pattern for each problem, whose keywords are given as JSON."""
    from cydnn.tuning.attention.staging import Staging

    for text in settings:
        os.write(1, f"<{text}>\n".encode())
        keywords = json.loads(text)
        ordered = keywords.pop("ordered", False)
        problem = cydnn.AttentionProblem.of(**keywords)
        Staging(problem, True, None, ordered).graph.built()
        os.write(1, f"<pack>0</{text}>\n".encode())


def log_norms(settings):
    """The same for normalisations."""
    from cydnn.tuning import graph

    for text in settings:
        os.write(1, f"<{text}>\n".encode())
        with mock.patch.object(graph, "LoweredGraph"):
            cydnn.NormalizationProblem.of(**json.loads(text))._graph.lowered(None, 16)
        os.write(1, f"<pack>0</{text}>\n".encode())


def log_single_attention(names):
    """The backend's single operation, with a causal mask in its subgraph, and with dropout."""
    from cydnn._backend import tensors
    from cydnn._backend.attributes import make
    from cydnn.cli.replay.prelude import descriptor
    from cydnn.runtime.layouts import Layout

    def tensor(uid, shape=(1, 1, 1, 1), dtype="float32", **flags):
        return tensors.tensor(Layout.packed(dtype, shape), uid, 16, **flags)

    x, y = (tensor(uid, (2, 4, 128, 128), is_virtual=True) for uid in (50, 51))
    hidden, test = tensor(52, is_by_value=True), capi.CUDNN_POINTWISE_CMP_GE
    mask = make("OPERATION_DIAGONAL_BAND_MASK", xdesc=x, ydesc=y, bdesc=hidden, comparison_mode=test)
    parts = {f"{name}DESC": tensor(n, (2, 4, 128, 64), "float16") for n, name in enumerate("QKVO")}
    parts |= {"SCALEDESC": tensor(4, is_by_value=True), "SUBGRAPH": make("OPERATIONGRAPH", ops=[mask])}
    parts |= {
        "DROPOUT_SEED_DESC": tensor(5, dtype="int64"),
        "DROPOUT_OFFSET_DESC": tensor(6, dtype="int64"),
    }
    given = [(name, capi.CUDNN_TYPE_BACKEND_DESCRIPTOR, part) for name, part in parts.items()]
    given += [
        ("SUBGRAPH_INPUT_UID", capi.CUDNN_TYPE_INT64, 51),
        ("SUBGRAPH_OUTPUT_UID", capi.CUDNN_TYPE_INT64, 52),
    ]
    given.append(("DROPOUT_PROBABILITY", capi.CUDNN_TYPE_FLOAT, 0.25))
    os.write(1, f"<{names[0]}>\n".encode())
    descriptor(
        capi.CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
        *(
            (getattr(capi, f"CUDNN_ATTR_OPERATION_SDPA_FWD_{name}"), c_type, [x])
            for name, c_type, x in given
        ),
    )
    os.write(1, f"<pack>0</{names[0]}>\n".encode())


def with_an_execution(log):
    """The log of a graph's descriptors, and a record that runs its operations."""
    finalised = (
        r"Finalize\(\) called:\ni! {5}descriptor(: type=CUDNN_BACKEND_OPERATION_.*\n(?:i! {9}.*\n)*)"
    )
    operations = [
        f"i!{' ' * 21}operation" + text.replace("i!", "i!" + " " * 16)
        for text in re.findall(finalised, log)
    ]
    count = int(log.rpartition("<pack>")[2])
    pointers = [f"i!{' ' * 9}Uid={n}: location=dev; addr={n << 24:#x};\n" for n in range(1, count + 1)]
    record = executions("pytorch")[0].decode()
    record = re.sub(r"(?s)i! +operation: .*?(?=i! +engine_id)", "".join(operations), record)
    return log + re.sub(r"(i! +Uid=.*\n)+", "".join(pointers), record)


def real_logs(what, names):
    """By name, the logs of "calls" of functions, or of the descriptors of "graphs" and the like."""
    result = python(
        "-m", "support.replays", what, *names, CUDNN_LOGLEVEL_DBG="3", CUDNN_LOGDEST_DBG="stdout"
    )
    assert result.returncode == 0, result.stderr
    return {name: result.stdout.partition(f"<{name}>")[2].partition(f"</{name}>")[0] for name in names}


def calls_made(script, **replaced):
    """Run a script, and give the name and the arguments of each of its calls that takes the handle."""
    made, namespace = [], {}

    def spy(name, function):
        def noting(*arguments):
            if arguments and isinstance(arguments[0], cydnn.Handle):
                made.append((name, arguments))
            return function(*arguments)

        return noting

    helpers, start, body = script.partition("\nhandle = ")
    exec(helpers, namespace)
    namespace |= replaced
    for name in set(re.findall(r"(?m)^ *(cudnn\w+)\(", body)):
        namespace[name] = spy(name, namespace[name])
    with attributes_noted(namespace):
        exec(start + body, namespace)
    return made


if __name__ == "__main__":
    sys.path.append(str(ROOT / "include"))
    {
        "calls": log_plausible_calls,
        "graphs": log_graphs,
        "attention": log_attention,
        "norms": log_norms,
        "sdpa": log_single_attention,
    }[sys.argv[1]](sys.argv[2:])
