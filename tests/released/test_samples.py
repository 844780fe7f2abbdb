"""What version 0.1.0 made of `released.samples` still opens, and means the same."""

import json
import pickle
from pathlib import Path

from released import samples

import cydnn
from cydnn import graph, ops
from cydnn.runtime import libraries
from support import run_script

STORED = Path(__file__).with_name("stored")
PICKLES = STORED / "pickles-0.1.0.pickle"


def meaning(thing):
    if isinstance(thing, graph.OperationGraph):
        return thing.problem
    if isinstance(thing, graph.Normalized | graph.NormalizationGradients):
        return [meaning(part) for part in thing]
    if isinstance(thing, cydnn.DropoutState):
        return thing.probability, thing.seed, bytes(thing.states)
    if isinstance(thing, graph.Tensor | ops.Generator | ops.Kernel | Exception):
        return repr(thing)
    return (thing.contents, repr(thing)) if hasattr(thing, "contents") else thing


def test_each_pickle_gives_what_would_be_made_today(cpu_handle):
    loaded = [pickle.loads(data) for data in pickle.loads(PICKLES.read_bytes())]
    for old, new in zip(loaded, samples.everything(), strict=True):
        assert (type(old), meaning(old)) == (type(new), meaning(new))


def test_pickled_tensors_still_make_their_graph(cpu_handle):
    loaded = [pickle.loads(data) for data in pickle.loads(PICKLES.read_bytes())]
    (normalized,) = (x for x in loaded if isinstance(x, graph.Normalized))
    (expected,) = (x for x in loaded if isinstance(x, graph.OperationGraph))
    doubled, scale, *_ = normalized.y._step.inputs
    x = doubled._step.inputs[0]
    assert graph.OperationGraph([x, scale], normalized).problem == expected.problem


def test_pickles_open_in_a_process_that_has_imported_nothing():
    code = f"""
        import pickle
        pickles = pickle.load(open({str(PICKLES)!r}, "rb"))
        print(len([pickle.loads(data) for data in reversed(pickles)]))
    """
    assert int(run_script(code, CYDNN_DEVICE="cpu")) == len(pickle.loads(PICKLES.read_bytes()))


def test_each_form_of_problem_finds_its_saved_search(cpu_handle, monkeypatch, tmp_path):
    text, problems = (STORED / "searches-1-every-kind.json").read_text(), samples.problems()
    (tmp_path / "searches.json").write_text(text)
    monkeypatch.setattr(libraries, "cudnn_version", lambda: 91900)
    cydnn.use_cache(tmp_path / "searches.json")
    for problem, record in zip(problems, json.loads(text)["searches"], strict=True):
        results = problem.search(cpu_handle)
        assert (results.saved, results[0].gpu_time) == (True, record["candidates"][0]["gpu_time"])
