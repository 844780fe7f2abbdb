"""The child process. It takes jobs on standard input, and tells its parent of each trial beforehand."""

import faulthandler
import json
import os
import random
import sys
import traceback
import warnings
from typing import NamedTuple

import cydnn
from cydnn import capi
from cydnn._calls.resources import Resource
from support.spoiling.calls import ENTRIES, TABLE_OF, Call
from support.spoiling.spoils import spoils_of


class Trial(NamedTuple):
    """A spoil for each of some arguments.

    With `refit`, the arrays are as large as the spoiled arguments say. With `everywhere`, a descriptor
    that is passed several times is spoiled alike in each place.
    """

    spoils: dict
    refit: bool = False
    everywhere: bool = False

    def __str__(self):
        parts = [f"{key} {spoil.words}" for key, spoil in self.spoils.items()] or ["the plausible call"]
        notes = ["(in all its places)"] * self.everywhere + ["(arrays to match)"] * self.refit
        return " ".join([" and ".join(parts), *notes])


def trials_of(call, rng, effort):
    """The plausible call, then single spoils, then pairs. An `effort` of 10 takes every single one."""
    choices = {key: spoils_of(call, key) for key in call.arguments}
    trials = [Trial({})]
    # Wrong kinds meet the same few lines in all generated functions, and cuBLAS's come in threes.
    entry = ENTRIES.get(call.name)
    shallow = 0.1 if entry and not entry.manual else 0.3
    deep = 0.1 if entry and (entry.entry or "Find" in call.name) else 0.35
    for key, spoils in choices.items():
        value = call.arguments[key]
        places = [other for other, given in call.arguments.items() if given is value]
        is_first_of_many = isinstance(value, Resource) and places[1:] and places[0] == key
        for spoil in spoils:
            chance = (
                1 if spoil.words in ("None", "closed", "unset") else deep if spoil.is_deep else shallow
            )
            if rng.random() < effort * chance:
                trials.append(Trial({key: spoil}, spoil.is_deep and bool(call.extents)))
            if is_first_of_many and spoil.is_deep and rng.random() < effort * chance:
                trials.append(Trial({key: spoil}, bool(call.extents), True))
    for _ in range(round(effort * 5 * deep * len(choices)) if len(choices) > 1 else 0):
        keys = rng.sample(list(choices), 2)
        pair = {key: rng.choice([spoil for spoil in choices[key] if spoil.is_deep]) for key in keys}
        trials.append(Trial(pair, bool(call.extents) and rng.random() < 0.7))
    return trials


def spoiled(call, trial):
    """A trial's arguments, or None if cydnn refuses to make one of them."""
    arguments, arrays = dict(call.arguments), {*call.extents, *call.derived}
    try:
        for key in trial.spoils.keys() - arrays:
            value = trial.spoils[key].make(call.arguments[key], call.arguments)
            for other, given in call.arguments.items():
                if other == key or (trial.everywhere and given is call.arguments[key]):
                    arguments[other] = value
        if trial.spoils.keys() - arrays:
            call.refit(arguments, trial.refit)
        for key in sorted(trial.spoils.keys() & arrays):
            arguments[key] = trial.spoils[key].make(arguments[key], call.arguments)
    except cydnn.Error:
        return None
    return arguments


def may_be_refused(name, variant, device, error):
    """Whether a plausible call may end in this error."""
    if name.endswith("ablePeerAccess"):  # the scene has one device
        return True
    if isinstance(error, cydnn.LibraryError):
        return name in ENTRIES and ENTRIES[name].since > cydnn.cudnn_version()
    # The long convolution's sizes come from cuDNN with no handle, and it asks the GPU for them.
    needs_gpu = "reference device" in str(error) or name == "cudnnLongFFTCausalConv1dGetBufferSizes"
    lacking = TABLE_OF[name] == "removed" or (device == "cpu" and needs_gpu)
    return isinstance(error, cydnn.NotSupportedError) and (variant > 0 or lacking)


def described(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error!s:.300} [{os.path.basename(frame.filename)}:{frame.lineno}]"


def run(tell, name, variant, seed, effort, device, fenced, start, avoided, only):
    """One job: the trials of one variant of one function, from `start` on."""
    try:
        call = Call(name, variant, fenced)
    except cydnn.Error as error:
        if not may_be_refused(name, variant, device, error):
            tell("fault", f"its scene fails: {described(error)}")
        return
    if call.is_left_out:
        return
    trials = trials_of(call, random.Random(f"{seed} {name} {variant}"), effort)
    for index, trial in enumerate(trials):
        if index < start or only not in (None, index) or trial.spoils.keys() & avoided:
            continue
        tell("trial", index, str(trial), list(trial.spoils))
        call, failure = call or Call(name, variant, fenced), None
        fences = list(call.fences)
        if (arguments := spoiled(call, trial)) is None:
            continue
        try:
            call.run(arguments)
        except Exception as error:
            failure = error
        if failure and not isinstance(failure, cydnn.Error):
            tell("fault", described(failure))
        elif failure and not index and not may_be_refused(name, variant, device, failure):
            tell("fault", f"is refused: {described(failure)}")
        if name == "cudnnSetCallback":
            capi.cudnnSetCallback(0, None, None)
        cydnn.set_device(device)
        cydnn.synchronize()  # after a kernel's fault it raises, and that ends this process
        if keys := not failure and call.overrun():
            tell("fault", f"writes past the end of {', '.join(keys)}")
        tell("outcome", "refusals" if failure else "results")
        call.fences = fences
        has_run = not failure or isinstance(failure, cydnn.CudnnError)
        if keys or (call.changes_its_arguments and has_run) or (call.is_used_up and not failure):
            call = None


def main():
    """cuBLAS and cuDNN print some complaints, so the parent is told through a pipe of its own."""
    faulthandler.enable()
    warnings.simplefilter("ignore")
    with open(int(sys.argv[1]), "w", buffering=1) as pipe:

        def tell(*message):
            pipe.write(json.dumps(message) + "\n")

        for line in sys.stdin:
            job = json.loads(line)
            cydnn.set_device(job["device"])
            try:
                run(tell, **job)
            except Exception as error:
                tell("fatal", described(error))
                os._exit(1)
            tell("done")


if __name__ == "__main__":
    main()
