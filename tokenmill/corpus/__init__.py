"""What concerns all of a dataset at once: duplicates, and the shuffle. No Beam, no torch."""
