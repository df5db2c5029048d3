"""The real command, with real worker processes, under real faults."""

import fcntl
import os
import pty
import re
import resource
import signal
import struct
import subprocess
import termios
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.datasets import SMALL_TOKENIZER, build, cli, command, contents, write_jsonl
from tests.support.texts import sentences

FILES = 40


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Enough that a job is still running when its first receipts appear."""
    folder = tmp_path_factory.mktemp("inputs")
    texts = sentences(240, words=200)
    for number in range(FILES):
        write_jsonl(folder / f"{number:02d}.jsonl.zst", [{"text": f"{number} {t}"} for t in texts])
    write_jsonl(folder / "large.jsonl.zst", [{"text": text} for text in texts * 12])
    return folder


@pytest.fixture(scope="module")
def clean(inputs, tmp_path_factory):
    return contents(build(tmp_path_factory.mktemp("clean"), inputs, chunk_tokens=100_000))


def arguments(inputs, output, workers=2):
    options = ["--output", output, "--workers", workers, "--chunk-tokens", 100_000]
    return ["tokenize", inputs, "--tokenizer", SMALL_TOKENIZER, *options]


def receipts(output):
    return {p.name: p.stat().st_mtime_ns for p in output.glob(".tokenmill/receipts/*.json")}


class Midway:
    """A job whose workers are frozen partway, so that a fault lands while work is missing."""

    def __init__(self, inputs, output, **options):
        options = {"stderr": subprocess.PIPE, "text": True} | options
        self.driver = subprocess.Popen(command(*arguments(inputs, output)), **options)
        while len(receipts(output)) < 3:
            assert self.driver.poll() is None
            time.sleep(0.005)
        (self.parent,) = psutil.Process(self.driver.pid).children()
        self.workers = self.parent.children()
        for worker in self.workers:
            worker.suspend()

    def thaw(self):
        for worker in self.workers:
            worker.resume()

    def finish(self):
        _, errors = self.driver.communicate(timeout=60)
        for process in (self.parent, *self.workers):
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)
        return self.driver.returncode, [
            line for line in (errors or "").splitlines() if "%" not in line
        ]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 5])
def test_any_number_of_workers_gives_the_same_bytes(inputs, clean, tmp_path, workers):
    result = cli(*arguments(inputs, tmp_path, workers))
    assert (result.returncode, result.stdout) == (0, "")
    assert contents(tmp_path) == clean
    *progress, dataset, closing = result.stderr.splitlines()
    assert all(re.match(r" *\d+% ", line) for line in progress)
    assert dataset.startswith(f"{tmp_path}: 12,480 documents")
    assert "tokens/s" in closing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        (lambda job: job.driver.kill(), -signal.SIGKILL, None),
        (lambda job: job.driver.send_signal(signal.SIGINT), 130, "Interrupted."),
        (lambda job: job.workers[1].kill(), 1, "error: A worker process was killed by signal 9."),
        (lambda job: job.parent.kill(), 1, "error: A worker process died."),
    ],
    ids=["kill", "interrupt", "dead worker", "dead parent"],
)
def test_a_stopped_job_finishes_only_what_is_missing(inputs, clean, tmp_path, fault, code, message):
    job = Midway(inputs, tmp_path)
    fault(job)
    found_code, lines = job.finish()
    assert found_code == code
    assert [line[: len(message)] for line in lines] == ([message] if message else [])
    assert not (tmp_path / "index.json").exists()

    finished = receipts(tmp_path)
    result = cli(*arguments(inputs, tmp_path, workers=3))
    assert "Kept earlier work" in result.stderr
    assert contents(tmp_path) == clean
    assert finished.items() < receipts(tmp_path).items()


@pytest.mark.slow
def test_a_second_run_is_refused_and_a_finished_one_changes_nothing(inputs, clean, tmp_path):
    job = Midway(inputs, tmp_path)
    second = cli(*arguments(inputs, tmp_path), "--eos", "false", "--overwrite")
    assert (second.returncode, "Another run is writing" in second.stderr) == (1, True)
    assert job.driver.poll() is None
    assert not (tmp_path / "index.json").exists()
    job.thaw()
    assert job.finish()[0] == 0
    assert contents(tmp_path) == clean

    times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert "nothing to do" in cli(*arguments(inputs, tmp_path)).stderr
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == times


@pytest.mark.slow
def test_a_full_disk_names_the_file_and_leaves_no_partial_chunk(inputs, clean, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    result = cli(*arguments(inputs, tmp_path), preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert re.fullmatch(
        rf"error: Cannot write {tmp_path}/chunk-\w+\.bin: .*space.*\n", result.stderr
    )
    assert contents(tmp_path).items() < clean.items()
    assert not (tmp_path / "index.json").exists()
    assert contents(build(tmp_path, inputs, chunk_tokens=100_000)) == clean


@pytest.mark.slow
def test_a_bad_row_ends_the_job_at_once_with_an_empty_home(inputs, tmp_path):
    folder, home = tmp_path / "in", tmp_path / "home"
    home.mkdir()
    folder.mkdir()
    for path in inputs.iterdir():
        (folder / path.name).symlink_to(path)
    # The largest task, so it starts first.
    (folder / "bad.jsonl").write_text('{"text": "a"}\n\x1b[2J oops\n' + " " * 1_000_000)
    environment = os.environ | {"HOME": str(home), "HF_HUB_OFFLINE": "1"}
    result = cli(*arguments(folder, tmp_path / "out"), env=environment)
    assert result.returncode == 1
    assert re.fullmatch(
        r"error: .*bad\.jsonl, line 2: it is not valid JSON [^\x1b\n]*\n", result.stderr
    )
    assert len(receipts(tmp_path / "out")) < FILES
    assert list(home.iterdir()) == []


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_and_no_port_is_opened(inputs, tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    job = Midway(inputs, tmp_path, stderr=terminal)
    shown = b""
    while not re.search(rb"\d [kM]B of .* MB", shown):
        shown += os.read(screen, 4096)
    processes = [psutil.Process(job.driver.pid), job.parent, *job.workers]
    assert [process.net_connections("inet") for process in processes] == [[]] * 4
    job.driver.kill()
    job.finish()
    os.close(screen)
    os.close(terminal)
    assert re.search(r"\r *\d+%\|.*\| tokenizing [\d.]+ .B of [\d.]+ MB", shown.decode())
