"""What the writer and the reader agree on about labels."""

IGNORE = -100  # the label that torch's cross entropy leaves out
