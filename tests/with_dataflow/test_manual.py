"""The manual's command, with the stand-ins' addresses."""

from tests.support.manual import example, replaced, run_shell


def test_the_command_submits_a_job(dataflow, gcs, run, monkeypatch):
    monkeypatch.chdir(run[1].parent)
    stand_in = " ".join(dataflow.options[dataflow.options.index("--no_auth") :])
    command = replaced(example("docs/scaling.md", "--runner dataflow"), {"gs://bucket": gcs.root})
    # This environment borrows the package from the main one, and so lacks its command.
    run_shell(f"python -m {command.strip()} {stand_in} --detach", dataflow.environment)

    (job,) = dataflow.jobs
    assert job["name"].partition("-")[0] == "tokenmill"
