"""Work on a stream that is written in Python, and takes bare addresses."""

from cydnn.runtime.launch cimport Launch, launch_on
from cydnn.runtime.streams cimport Stream

from collections.abc import Callable, Sequence

from cydnn.runtime import dry_runs, graphs
from cydnn.runtime.errors import Error
from cydnn.runtime.regions import Region


def enqueue(stream: Stream, regions: Sequence[Region], work: Callable[[], object],
            keep: Sequence[object] = ()) -> None:
    """Call `work` in the stream's context, after other streams' uses of the regions.

    Those on the host, and what is in `keep`, live until the work is done. A dry run leaves it out.
    """
    cdef Launch launch = launch_on(<Stream?> stream)
    cdef list kept = list(keep)
    for region in regions:
        try:
            if region.on_host and region.is_written and launch.dry:
                raise dry_runs.refusal("writing to the host")
            if region.on_host:
                kept.append(region.buffer)
            elif region.dtype is not None:
                launch.take(region.buffer, region.is_written)
        except Error as error:
            raise error._within(region.name) from None
    if launch.dry:
        return
    launch.settle()
    graphs.run_or_record(stream, work)
    if kept:
        launch.keep(kept)
    launch.end()
