"""From tokenized batches to a published dataset, with what resuming needs. No Beam, no torch."""
