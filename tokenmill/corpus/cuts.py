"""Cut a sequence into parts of about equal weight."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.ragged import runs


def even_cuts(bounds: NDArray[np.int64], most: int, wanted: int) -> list[int]:
    """The item that starts each part, then the number of items. `bounds` are running weights.

    There are `wanted` parts, or more if some would pass `most`, which only a lone item may.
    """
    items, total = len(bounds) - 1, int(bounds[-1])
    # Filled from the end: the earliest item from which that many parts can hold the rest.
    earliest = [items, *(items - stop for _, stop in runs(total - bounds[::-1], most))]
    cuts = [0]
    for after in reversed(range(min(max(wanted, len(earliest) - 1), items))):
        start = cuts[-1]
        even = bounds[start] + (total - bounds[start]) / (after + 1)
        nearest = int(bounds.searchsorted(even))
        nearest -= bool(even - bounds[nearest - 1] < bounds[nearest] - even)
        latest = min(int(bounds.searchsorted(bounds[start] + most, "right")) - 1, items - after)
        cuts.append(max(min(nearest, latest), earliest[min(after, len(earliest) - 1)], start + 1))
    return cuts
