"""Go on with the work that the first release left, wherever it is still right.

Two things have been corrected since. A few inputs are read otherwise, which `sources/revisions.py`
recognises, and their work is done again. And the digest of a `map` function overlooked a few of its
parts. Users' receipts hold that digest, so the first function that an output sees under it keeps it
as its name, and is recorded with its exact one. Any other function goes by its exact digest.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress

import msgspec

from tokenmill.curation.passes import CorpusPass
from tokenmill.pipelines.job import Job
from tokenmill.sources.functions import UserFunction
from tokenmill.sources.revisions import has_revised_rows, reads_differently
from tokenmill.sources.source import PinnedSource
from tokenmill.sources.units import Unit
from tokenmill.work.receipts import BatchReceipt
from tokenmill.work.workspace import REVISION, Workspace, sealed, unsealed

_LOG = logging.getLogger("tokenmill")
_FILE = "functions.json"
_THREADS = 4


class _Record(msgspec.Struct, frozen=True):
    exact: dict[str, str]  # by the number of the source and the old digest


def outdated_units(
    job: Job, receipts: Sequence[BatchReceipt], units: dict[str, Unit]
) -> Collection[str]:
    """Find the units that an earlier release finished, and that would now come out otherwise."""
    old = {receipt.unit for receipt in receipts if receipt.revision < REVISION}
    if not old:
        return ()
    # After a corpus step, what one unit gives depends on what all the others give.
    is_chained = any(isinstance(step, CorpusPass) for step in job.steps.values())
    asked = [*job.units, *job.references.units] if is_chained else [units[name] for name in old]
    with ThreadPoolExecutor(_THREADS) as threads:
        found = {
            unit.fingerprint for unit in compress(asked, threads.map(reads_differently, asked))
        }
    return old if is_chained and found else found


def warn_of_corrected_masks(job: Job) -> None:
    """Warn, and leave a finished dataset as it is, since a run may be training on it."""
    chats = [unit for unit in job.units if unit.rules.is_revised]
    if not chats or (job.workspace.read_record() or job.record).revision == REVISION:
        return
    if revised := next(filter(has_revised_rows, chats), None):
        finding = f"Rows in or beside {revised.files[0].name} are now read otherwise, so"
    elif not all(unit.is_local for unit in chats):
        finding = "If its conversations have such flags,"
    else:
        return
    _LOG.warning(
        "%s was built by an earlier tokenmill, which trained on replies with flags such as "
        "train: false. %s pass --overwrite to correct it.",
        job.workspace.output,
        finding,
    )


def with_old_chats_guarded(job: Job) -> Job:
    """Refuse new chats that would disagree with old remote ones, which are not read again."""
    remote = {unit.fingerprint for unit in job.units if unit.rules.is_revised and not unit.is_local}
    if not remote or job.sink.overwrite:
        return job
    receipts = job.sink.receipts.read(job.sink.receipts.names())
    if not any(receipt.revision == 1 and receipt.unit in remote for receipt in receipts):
        return job
    guarded = {n: replace(each, joins_old_work=True) for n, each in job.formatters.items()}
    return replace(job, formatters=guarded)


def as_known_in(workspace: Workspace, source: int, function: UserFunction) -> UserFunction:
    """Give the function the fingerprint under which this output knows it."""
    if function.fingerprint == function.exact_digest:
        return function
    recorded = _read(workspace).get(_key(source, function), function.exact_digest)
    is_same = recorded == function.exact_digest
    return function if is_same else replace(function, fingerprint=function.exact_digest)


def record_functions(workspace: Workspace, sources: Mapping[int, PinnedSource]) -> None:
    """Record the functions that go by an old digest, before any work is stored under one."""
    functions = {n: source.rules.function for n, source in sources.items() if source.rules.function}
    inexact = {_key(n, f): f for n, f in functions.items() if f.fingerprint != f.exact_digest}
    known = _read(workspace) if inexact else {}
    if not (new := {key: each for key, each in inexact.items() if key not in known}):
        return
    built = workspace.read_record()
    has_old_work = built.revision == 1 if built else bool((workspace.root / "receipts").sizes())
    if has_old_work and not known:
        _LOG.warning(
            "%s was begun by an earlier tokenmill, which could overlook a change to the try blocks "
            "or the closure of %s. If you have changed those since, pass --overwrite.",
            workspace.output,
            " and ".join(sorted({each.name for each in new.values()})),
        )
    exact = known | {key: each.exact_digest for key, each in new.items()}
    workspace.root.write(_FILE, sealed(_Record(exact)))


def _read(workspace: Workspace) -> dict[str, str]:
    record = unsealed(workspace.root.read(_FILE), _Record)
    return record.exact if record else {}


def _key(source: int, function: UserFunction) -> str:
    return f"{source} {function.fingerprint}"
