"""Warn of what looks like a mistake in a tokenized corpus, whose files name no tokenizer."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from itertools import groupby

from tokenmill.examples.formatting import Formatter
from tokenmill.examples.kinds.imported import IMPORTED
from tokenmill.inspection.display import spread
from tokenmill.pipelines.recipe import DatasetSettings
from tokenmill.sources.compression import DamagedFileError
from tokenmill.sources.file_formats import IMPORT_FORMATS
from tokenmill.sources.files import InputFile
from tokenmill.sources.read import read_task
from tokenmill.sources.rules import ImportRules, ReadRules, Share
from tokenmill.sources.source import PinnedSource
from tokenmill.sources.units import Task, plan_units
from tokenmill.tokenizing.encoder import Encoder
from tokenmill.tokenizing.tokenizer import Tokenizer, text_backend
from tokenmill.wording import excerpt

_LOG = logging.getLogger("tokenmill")
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_SAMPLE_FILES = 4
_SAMPLE_BYTES = 1 << 16
_IDS_A_DOCUMENT = 2048
_FEWEST_IDS = 100
_SHORTEST_RUN = 8
_LEAST_AGREEMENT = 0.93  # Real text gave 98% or more, and with a wrong BPE tokenizer 90% at most.


def tokenizer_rules(encoder: Encoder) -> ImportRules:
    """Give what the tokenizer and the dataset's `eos` tell the reader of a corpus."""
    if not (encoder.tokenizer and (info := encoder.content.tokenizer)):
        return ImportRules()
    is_disputed = "eos" in encoder.tokenizer.disputed and not isinstance(encoder.eos, str)
    return ImportRules(eos_id=None if is_disputed else info.eos_id, vocab_size=info.vocab_size)


def warn_of_ids_beside_text(
    name: str, settings: DatasetSettings, sources: Collection[PinnedSource]
) -> None:
    """Warn that a comparison cannot see a text's copy in an imported corpus."""
    if len({source.rules.format in IMPORT_FORMATS for source in sources}) < 2:
        return
    for key in (key for key in ("dedup", "split_into") if getattr(settings, key)):
        _LOG.warning(
            "datasets.%s: %s compares imported ids only with ids, so it misses their copies in raw "
            "text. To find those, build the dataset without it, and derive one that has it.",
            name,
            key,
        )


def warn_of_held_out_files(source: PinnedSource) -> None:
    """nanoGPT and llm.c leave their validation set in the same folder as the training set."""
    if source.rules.format not in IMPORT_FORMATS:
        return
    held_out = [file for file in source.files if _HELD_OUT.search(file.name)]
    if held_out and any(_TRAINING.search(file.name) for file in source.files):
        _LOG.warning(
            "%s is named like held-out data, and is read along with the training files. To leave "
            "it out, name the others with a glob, such as *train*.",
            held_out[0].info.path,
        )


def warn_of_doubtful_ids(source: PinnedSource, formatter: Formatter, encoder: Encoder) -> None:
    """Look at the start of a few files. Ids may be odd on purpose, so this refuses nothing."""
    if source.rules.format not in IMPORT_FORMATS or encoder.tokenizer is None:
        return
    is_megatron = source.rules.format == "megatron"
    for file in spread(source.files)[:_SAMPLE_FILES]:
        documents = _first_documents(file, source.rules)
        doubts = [_other_tokenizer(documents, encoder.tokenizer)]
        if formatter.kind == IMPORTED:
            doubts.append(_missing_bos(documents, encoder))
            doubts += [_missing_eos(documents, encoder)] if is_megatron else []
        for doubt in filter(None, doubts):
            _LOG.warning("%s: %s", file.info.path, doubt)
        if any(doubts):
            return


def _first_documents(file: InputFile, rules: ReadRules) -> list[list[int]]:
    """Read a few documents, each cut to its start and its last id. The job reports any damage."""
    plain = ReadRules(
        _SAMPLE_BYTES, format=rules.format, imports=rules.imports, max_bad_rows=sys.maxsize
    )
    (unit,) = plan_units([file._replace(checksums=None, stop_row=None)], plain, 0)
    try:
        with closing(read_task(Task(unit, Share()))) as batches:
            rows = next(batches).rows
    except DamagedFileError:
        return []
    cells = [cell.values for cell in rows["input_ids"] if len(cell)] if len(rows) else []
    return [
        ids[: len(ids) - 1][:_IDS_A_DOCUMENT].to_pylist() + ids[-1:].to_pylist() for ids in cells
    ]


def _other_tokenizer(documents: list[list[int]], tokenizer: Tokenizer) -> str | None:
    """Decode the ids and encode them again. Only their own tokenizer gives nearly all back."""
    backend, controls = text_backend(tokenizer), set(tokenizer.controls.values())
    runs = (groupby(ids, controls.__contains__) for ids in documents)
    plain = [list(run) for each in runs for is_control, run in each if not is_control]
    plain = [ids for ids in plain if len(ids) >= _SHORTEST_RUN]
    if (total := sum(map(len, plain))) < _FEWEST_IDS:
        return None
    texts = list(map(backend.decode, plain))
    pairs = zip(plain, backend.encode(texts), strict=True)
    kept = sum((Counter(ids) & Counter(again.tolist())).total() for ids, again in pairs)
    if kept >= _LEAST_AGREEMENT * total:
        return None
    return (
        f"its ids do not look like those of {tokenizer.location}, which gives only "
        f"{kept / total:.0%} of them again for their text: {excerpt(max(texts, key=len))}. If that "
        "is not the corpus's text, name the tokenizer that made it, and build it again."
    )


def _missing_bos(documents: list[list[int]], encoder: Encoder) -> str | None:
    bos_id, _ = encoder.delimiters(by_default=False)
    if bos_id is None or not documents or any(ids[0] == bos_id for ids in documents):
        return None
    return (
        "its documents do not start with BOS, and bos adds nothing to a corpus that is imported. "
        "To add it, give the source input_ids: input_ids."
    )


def _missing_eos(documents: list[list[int]], encoder: Encoder) -> str | None:
    eos_id, endings = tokenizer_rules(encoder).eos_id, {ids[-1] for ids in documents}
    if eos_id is None or not endings or eos_id in endings:
        return None
    if len(endings) == 1 and len(documents) >= 8:
        return (
            f"its documents end with the id {endings.pop()}, but EOS is {eos_id}. Check that this "
            "is the tokenizer that made it, or set eos to that token."
        )
    return (
        "its documents do not end with EOS, and none is added, so they run into each other in "
        "windows. To add it, give the source input_ids: input_ids, and the dataset eos: true."
    )
