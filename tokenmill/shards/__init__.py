"""The on-disk format: write, open and verify. `docs/format.md` specifies it."""
