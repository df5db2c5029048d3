"""Write fastText classifiers whose probabilities can be worked out by hand."""

import math
import struct

import numpy as np

WEIGHT = 6.0


def model_bytes(words_by_label, *, quantized=False, buckets=0, kind=3):
    """Each word adds WEIGHT to its label's logit, which is then divided by the number of words.

    The end of the line counts as a word, and `buckets` only makes the file larger.
    """
    labels, size = list(words_by_label), len(words_by_label)
    words = {"</s>": np.zeros(size)}
    for vector, own in zip(WEIGHT * np.eye(size), words_by_label.values(), strict=True):
        words |= dict.fromkeys(own.split(), vector)
    entries = [(word, 0) for word in words] + [(f"__label__{label}", 1) for label in labels]
    settings = size, 5, 5, 1, 5, 1, 3, kind, buckets, 0, 0, 100
    parts = [struct.pack("<14id", 793712314, 12, *settings, 1e-4)]
    parts.append(struct.pack("<3i2q", len(entries), len(words), size, 100, -1))
    parts += [name.encode() + struct.pack("<xqb", 1, is_label) for name, is_label in entries]
    inputs = np.concatenate([list(words.values()), np.zeros((buckets, size))])
    write = _quantized if quantized else _dense
    for matrix in (inputs, np.eye(size)):
        parts += [struct.pack("<?", quantized), write(matrix.astype("<f4"))]
    return b"".join(parts)


def probability(own, others, labels=2):
    """For a text with `own` words of the label, and `others` of one other label."""
    mine, theirs = (math.exp(WEIGHT * count / (own + others + 1)) for count in (own, others))
    return mine / (mine + theirs + labels - 2)


def _dense(matrix):
    return struct.pack("<2q", *matrix.shape) + matrix.tobytes()


def _quantized(matrix):
    """Each row is a centroid of its own, and has the norm 1."""
    rows, size = matrix.shape
    centroids = np.zeros((256, size), "<f4")
    centroids[:rows] = matrix
    codes = struct.pack("<?2qi", True, rows, size, rows) + bytes(range(rows))
    norms = bytes(rows) + struct.pack("<4i", 1, 1, 1, 1) + np.ones(256, "<f4").tobytes()
    return codes + struct.pack("<4i", size, 1, size, size) + centroids.tobytes() + norms
