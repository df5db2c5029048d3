import json
import signal
import subprocess
from collections import Counter

import psutil
import pytest

from tests.corpus.support import recipe_keys
from tests.curation import whole_crawl
from tests.runners.recipes import FILES, summary, web_of, write_recipe
from tests.support.datasets import cli, command, contents, ledger
from tests.support.s3 import SECRET
from tests.with_flink.cluster import HOSTS, SLOTS, listening, started, until


def test_both_hosts_work_and_the_bytes_are_the_local_runners(flink, s3, inputs, local, tmp_path):
    recipe = write_recipe(tmp_path, s3.upload(inputs, "in"), s3.options, ["web"])
    done = cli("run", recipe, "--output", f"{s3.root}/out", *flink.options)

    assert done.returncode == 0, done.stderr
    assert contents(s3.download("out", tmp_path / "out")) == web_of(local)
    assert summary(done.stderr, f"{s3.root}/out") == [each for each in local[1] if "/web" in each]
    assert "in 4 slots" in done.stderr
    assert len(flink.began()) == FILES
    assert {host for _, host, _ in flink.began()} == set(HOSTS)
    logs = "".join(path.read_text() for path in flink.folder.glob("*.log"))
    assert SECRET not in logs + done.stderr
    for host, address in HOSTS.items():
        assert listening(flink.processes[f"{host}-pool"].pid) == {address}


def test_a_bad_row_is_reported_as_it_is_locally_and_not_retried(flink, s3, tmp_path):
    s3.put("in/text/a.jsonl", b'{"text": "fine", "first": false}\n{"text": broken\n')
    recipe = write_recipe(tmp_path, f"{s3.root}/in", s3.options, ["web"])
    done = cli("run", recipe, "--output", f"{s3.root}/out", "--quiet", *flink.options)

    here = cli("run", recipe, "--output", tmp_path / "out", "--quiet", "--workers", 1)
    assert "a.jsonl" in here.stderr
    assert (done.returncode, done.stderr) == (1, here.stderr)


def test_each_slot_has_a_process_and_stopping_the_command_cancels_the_job(
    flink, s3, inputs, tmp_path
):
    recipe = write_recipe(tmp_path, s3.upload(inputs, "in"), s3.options, ["web"])
    (flink.notes / "hold").touch()
    arguments = ["--output", f"{s3.root}/out", "--job_name", "stopped", *flink.options]
    with started(command("run", recipe, *arguments)) as job:
        until(lambda: len(flink.began()) > 8 or job.poll() is not None)
        assert job.poll() is None
        until(lambda: len({process for _, _, process in flink.began()}) == SLOTS * len(HOSTS), 60)
        (java,) = psutil.Process(job.pid).children()
        assert (java.name(), listening(job.pid), listening(java.pid)) == ("java", set(), set())
        job.terminate()
        assert job.wait() == 128 + signal.SIGINT
    (flink.notes / "hold").unlink()

    def state():
        jobs = flink.ask("jobs/overview")["jobs"]
        return next(each["state"] for each in jobs if each["name"].startswith("stopped-"))

    until(lambda: state() != "CANCELLING")
    assert state() == "CANCELED"


@pytest.mark.timeout(480)  # two jobs of many stages
def test_every_stage_of_dedup_and_shuffle_gives_the_local_bytes_despite_a_dead_worker(
    flink, s3, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(flink.hook), prepend=":")
    datasets = recipe_keys(tmp_path / "in", 1000, length=8, chunk_tokens=1000)
    text = json.dumps({"datasets": datasets, "storage": s3.options})
    (recipe := tmp_path / "recipe.yaml").write_text(
        text.replace(str(tmp_path / "in"), s3.upload(tmp_path / "in", "in"))
    )
    assert cli("run", recipe, "--output", tmp_path / "local").returncode == 0
    (flink.hook / "fatal").write_text(r"\.bin$")
    done = cli("run", recipe, "--output", f"{s3.root}/out", *flink.options)

    assert done.returncode == 0, done.stderr
    assert "Submitting what is still missing" in done.stderr
    assert contents(s3.download("out", tmp_path / "out")) == contents(tmp_path / "local")
    assert ledger(tmp_path / "out/train")["dropped"].keys() == {"duplicate", "excluded"}
    assert s3.keys("out/train/.tokenmill/scratch") == []


@pytest.mark.timeout(480)  # a job of many stages
def test_a_crawl_with_every_curating_step_gives_the_local_bytes(flink, s3, tmp_path):
    whole_crawl.write_inputs(tmp_path / "in")
    inputs = s3.upload(tmp_path / "in", "in")
    recipe = whole_crawl.write_recipe(tmp_path / "recipe.yaml", inputs, storage=s3.options)
    assert cli("run", recipe, "--output", tmp_path / "local").returncode == 0
    done = cli("run", recipe, "--output", f"{s3.root}/out", "--only", "web", *flink.options)

    assert done.returncode == 0, done.stderr
    assert contents(s3.download("out", tmp_path / "out") / "web") == contents(
        tmp_path / "local/web"
    )
    assert {"contaminated", "near_duplicate"} < ledger(tmp_path / "out/web")["dropped"].keys()


def test_a_killed_task_manager_costs_no_finished_work(flink, s3, inputs, local, tmp_path):
    """It comes last, since the cluster is left with one task manager."""
    recipe = write_recipe(tmp_path, s3.upload(inputs, "in"), s3.options, ["web"])
    (flink.notes / "hold").touch()

    def finished():
        return {json.loads(s3.get(key))["key"][2] for key in s3.keys("out/web/.tokenmill/receipts")}

    arguments = command("run", recipe, "--output", f"{s3.root}/out", *flink.options)
    with started(arguments, stderr=subprocess.PIPE, text=True) as job:
        until(lambda: (len(flink.began()) > 8 and finished()) or job.poll() is not None)
        earlier = finished()
        flink.processes["left"].kill()
        flink.processes["left"].wait()
        (flink.notes / "hold").unlink()
        stderr = job.communicate()[1]

    assert job.returncode == 0, stderr
    assert "Submitting what is still missing" in stderr
    assert "in 2 slots" in stderr
    assert 0 < len(earlier) < FILES
    times = Counter(file for file, _, _ in flink.began())
    assert {times[file] for file in earlier} == {1}
    assert contents(s3.download("out", tmp_path / "out")) == web_of(local)
