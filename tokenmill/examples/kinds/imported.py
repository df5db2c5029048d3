"""The documents of a tokenized corpus, which are stored exactly as they are."""

from dataclasses import replace

from tokenmill.batch import Batch
from tokenmill.examples.kinds.ids import IDS
from tokenmill.tokenizing.encoder import Encoder


def _encode(encoder: Encoder, batch: Batch) -> Batch:
    """Add no BOS or EOS. A document that lacks one may go on in the corpus's next file."""
    return IDS.encode(replace(encoder, bos=False, eos=False), batch)


IMPORTED = replace(IDS, name="imported_ids", encode=_encode)
