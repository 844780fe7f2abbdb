"""What older versions of cuDNN lack or get wrong in fused attention, by the checks of its frontend."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cydnn.runtime import libraries

if TYPE_CHECKING:
    from cydnn import AttentionProblem

_FAULTY = 91000, 91001
# Before this, ragged tensors were for Hopper and later, and with limits. Buckets rest on them.
RAGGED_ANYWHERE = 91801
# Up to this, backward is wrong for keys that end inside a tile, unless it is given the lengths.
LAST_TO_NEED_LENGTHS = 91500


def lack(problem: AttentionProblem, capability: tuple[int, int]) -> str | None:
    """Why the loaded cuDNN is not asked. With dropout, the answer is the same for both passes."""
    version = libraries.cudnn_version()
    is_hopper = capability[0] == 9
    is_wide = max(problem.head_size, problem.value_size) > 128
    needs = (
        (version in _FAULTY, "a right result", 91002),
        (problem.pages, "a paged cache", 90500),
        # Until then the caller had to clear the sums of dq, and ragged gradients had other layouts.
        (problem.direction == "backward", "the backward pass", 90600),
        (problem.dropout, "dropout", 90600),
        (problem.causal == "bottom_right", "a mask through the bottom right", 90700),
        (problem.window, "a window", 91002),
        (is_wide and (problem.pages or not is_hopper), "a head size over 128", 91002),
        (problem.tokens and capability < (9, 0), "a ragged batch on this GPU", RAGGED_ANYWHERE),
    )
    lacking = [(since, feature) for is_used, feature, since in needs if is_used and version < since]
    if not lacking:
        return None
    since, feature = max(lacking)
    return libraries.need_cudnn(since, f"in fused attention, {feature}")
