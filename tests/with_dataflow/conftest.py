import pytest

from tests.runners.recipes import write_inputs, write_recipe
from tests.storage.conftest import gcs  # noqa: F401
from tests.with_dataflow.service import Dataflow


@pytest.fixture
def dataflow(gcs):
    with Dataflow(gcs) as service:
        yield service


@pytest.fixture
def run(gcs, tmp_path):
    """The arguments that run a recipe from the bucket to the bucket."""
    for path in write_inputs(tmp_path / "inputs").rglob("*.jsonl*"):
        gcs.put(str(path.relative_to(tmp_path)), path.read_bytes())
    recipe = write_recipe(tmp_path / "recipe", f"{gcs.root}/inputs", gcs.options)
    return ["run", recipe, "--output", f"{gcs.root}/out"]
