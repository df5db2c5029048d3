"""Each fuzzer is made once with an empty folder, then called with a generator for each case."""

from tests.fuzz.datasets import Chunks, Indexes
from tests.fuzz.kernels import Filters
from tests.fuzz.minhash import MinHash
from tests.fuzz.overlaps import Overlaps
from tests.fuzz.recipes import Recipes
from tests.fuzz.reruns import Reruns
from tests.fuzz.states import States
from tests.fuzz.templates import Templates

FUZZERS = {
    each.__name__.lower(): each
    for each in (Templates, Indexes, Chunks, States, Recipes, Reruns, Filters, MinHash, Overlaps)
}
