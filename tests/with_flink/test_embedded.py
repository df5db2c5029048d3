import subprocess

import psutil

from tests.runners.recipes import summary, write_recipe
from tests.support.datasets import cli, command, contents
from tests.with_flink.cluster import JAR, listening, started, until

OPEN = "--flink_open_ports"


def test_without_a_cluster_it_gives_the_same_bytes_and_leaves_nothing(inputs, local, tmp_path):
    arguments = ["--output", tmp_path / "out", "--runner", "flink", "--workers", 2, OPEN, *JAR]
    addresses, children = set(), set()
    recipe = write_recipe(tmp_path, inputs)
    with started(command("run", recipe, *arguments), stderr=subprocess.PIPE, text=True) as job:

        def has_ended():
            addresses.update(listening(job.pid))
            children.update(psutil.Process(job.pid).children(recursive=True))
            return job.poll() is not None

        until(has_ended)
        stderr = job.stderr.read()

    assert job.returncode == 0, stderr
    assert (contents(tmp_path / "out"), summary(stderr, tmp_path / "out")) == local
    assert "Traceback" not in stderr
    assert addresses == {"127.0.0.1"}  # the worker pool
    assert len(children) >= 3  # Java and two workers
    assert not [child for child in children if child.is_running()]


def test_a_damaged_jar_is_explained(inputs, tmp_path):
    (jar := tmp_path / "server.jar").write_text("no jar")
    arguments = ["--output", tmp_path / "out", "--runner", "flink", "--flink_job_server_jar", jar]
    done = cli("run", write_recipe(tmp_path, inputs), *arguments, OPEN)

    assert done.returncode == 1
    assert "error: Beam's Flink runner did not start" in done.stderr
