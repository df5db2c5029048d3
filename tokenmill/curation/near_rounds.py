"""Decide which documents are near-duplicates, in a fixed number of rounds.

A document goes only if its sketch is similar to that of an earlier one that stays.

1. Match. A document's candidates are the first documents with each of its band keys. So it has at
   most KEYS of them, however many share a key.
2. Verify. It is compared with each. With no similar candidate it is a root, and stays. Otherwise
   the most similar is its parent, and so each root heads a family.
3. Judge. A document that is similar to a root goes. That settles all but a few.
4. Settle. The rest of each family pass one worker in order, a group at a time. One goes if a
   similar candidate has stayed, or if it is similar to one of the last RECENT that have.

Each rule looks only at earlier documents, and none at the bounds of groups or partitions.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.curation.parcels import Integers, Parcel, SharedRows, pack, receive, send
from tokenmill.curation.passes import POSITIONS_A_GROUP, Signatures, drop
from tokenmill.curation.similarity import KEYS, RECENT, SKETCH_WIDTH
from tokenmill.hashing import hashed
from tokenmill.storage import Folder
from tokenmill.work.exchange import Message, message

_NONE = -1  # in place of a position
_SKETCHES_AT_ONCE = 1 << 17


class _Group(NamedTuple):
    """What a group sends to its own next round."""

    corpus: str
    number: int
    partitions: int
    # For each row: its source, its repeat and KEYS positions, whose meaning depends on the round.
    rows: Parcel

    @property
    def start(self) -> int:
        return self.number * POSITIONS_A_GROUP


class _Kept(NamedTuple):
    """The documents of a family that have stayed so far, apart from its root."""

    positions: Integers = np.empty(0, np.int64)
    recent: Integers = np.empty((0, SKETCH_WIDTH), np.int64)  # the sketches of the last RECENT


@dataclass(frozen=True)
class Rounds:
    scratch: Folder
    least_matches: int

    def scatter(self, signatures: Signatures) -> Iterator[Message]:
        """Send each key once for each repeat of a source, or copies would flood a partition."""
        if not len(signatures.positions):
            return
        values, positions, sources, repeats = (each.view(np.int64) for each in signatures[:4])
        number = int(positions[0]) // POSITIONS_A_GROUP
        self._sketches(signatures.corpus).write(number, values[:, KEYS:])
        salts = hashed(sources, repeats).view(np.int64)
        leaders = np.array([_first_equal(values[:, band] ^ salts) for band in range(KEYS)])
        (own,) = pack(self.scratch, number, [np.vstack([sources, repeats, leaders])])
        yield message(
            "verify", number, _Group(signatures.corpus, number, signatures.partitions, own)
        )
        bands, rows = np.nonzero(leaders == np.arange(len(values)))
        table = np.array(
            [values[rows, bands], bands, positions[rows], sources[rows], repeats[rows]]
        )
        yield from send(self.scratch, number, "match", table[0] % signatures.partitions, table)

    def match(self, parcels: Iterable[Parcel]) -> Iterator[Message]:
        """Tell the groups of an earlier document with the same key, where there is one."""
        keys, bands, positions, sources, repeats = np.hstack(list(receive(self.scratch, parcels)))
        firsts = _first_equal(keys)
        if repeats.any():  # A source's repeats do not see each other, so that they all survive.
            in_repeat = _first_equal(keys ^ hashed(sources, repeats).view(np.int64))
            firsts = np.where(sources[firsts] == sources, in_repeat, firsts)
        known = np.flatnonzero(positions[firsts] < positions)
        table = np.array([bands[known], positions[known], positions[firsts[known]]])
        yield from send(self.scratch, 0, "verify", table[1] // POSITIONS_A_GROUP, table)

    def verify(self, contents: Iterable[_Group | Parcel]) -> Iterator[Message]:
        received = list(contents)
        (group,) = (each for each in received if isinstance(each, _Group))
        table = group.rows.read(self.scratch)
        positions = group.start + np.arange(table.shape[1])
        firsts = np.tile(positions, (KEYS, 1))
        answers = (each for each in received if isinstance(each, Parcel))
        for bands, asking, found in receive(self.scratch, answers):
            firsts[bands, asking - group.start] = found
        similar = self._similar(group, positions, np.take_along_axis(firsts, table[2:], axis=1).T)
        parents = np.where(similar[:, 0] == _NONE, positions, similar[:, 0])
        self._ancestors(group.corpus).write(group.number, _highest_within(parents, group.start))
        if (parents != positions).any():
            (own,) = pack(self.scratch, group.number, [np.vstack([table[:2], similar.T])])
            yield message("judge", group.number, group._replace(rows=own))

    def judge(self, groups: Iterable[_Group]) -> Iterator[Message]:
        (group,) = groups
        table, ancestors = group.rows.read(self.scratch), self._ancestors(group.corpus)
        rows = np.flatnonzero(table[2] != _NONE)
        table, positions = table[:, rows], group.start + rows
        candidates = np.setdiff1d(table[2:], [_NONE])
        is_root = np.isin(table[2:], candidates[ancestors.read(candidates)[:, 0] == candidates])
        goes, best = is_root.any(axis=0), np.take_along_axis(table[2:], is_root.argmax(0)[None], 0)
        yield from drop(positions[goes], 0, best[0, goes])
        table, positions = table[:, ~goes], positions[~goes]
        families = _roots_above(table[2], ancestors)
        sketches = self._sketches(group.corpus).read(positions)
        table = np.vstack([positions, families, table, sketches.T])
        partitions = hashed(families).view(np.int64) % group.partitions
        yield from send(self.scratch, group.number, "settle", partitions, table)

    def settle(self, parcels: Iterable[Parcel]) -> Iterator[Message]:
        earlier: dict[int, _Kept] = {}  # by family, as the earlier sources left it
        by_repeat: dict[int, dict[int, _Kept]] = defaultdict(dict)  # as this source has changed it
        current = None
        for table in receive(self.scratch, parcels):
            table = table[:, np.lexsort(table[[0, 1, 3, 2]])]
            positions, originals = table[0].copy(), np.empty(table.shape[1], np.int64)
            similar, sketches = table[4 : 4 + KEYS].T.copy(), table[4 + KEYS :].T.copy()
            starts = np.flatnonzero(np.diff(table[1:4], prepend=_NONE).any(axis=0))
            runs = pairwise([*starts.tolist(), len(positions)])
            for (family, source, repeat), run in zip(
                table[1:4, starts].T.tolist(), runs, strict=True
            ):
                if source != current:
                    earlier |= by_repeat[0]
                    by_repeat, current = defaultdict(dict), source
                kept = by_repeat[repeat].get(family) or earlier.get(family, _Kept())
                own = slice(*run)
                originals[own], by_repeat[repeat][family] = self._continued(
                    kept, positions[own], similar[own], sketches[own]
                )
            goes = originals != positions
            yield from drop(positions[goes], 0, originals[goes])

    def _similar(self, group: _Group, positions: Integers, candidates: Integers) -> Integers:
        """For each row, list its candidates that are similar to it, with the most similar first."""
        candidates = np.sort(candidates, axis=1)
        is_new = (np.diff(candidates, prepend=_NONE) > 0) & (candidates != positions[:, None])
        rows, others = np.nonzero(is_new)[0], candidates[is_new]
        matches = self._count_matches(group, rows, others)
        passed = np.flatnonzero(matches >= self.least_matches)
        passed = passed[np.lexsort((-matches[passed], rows[passed]))]
        rows, similar = rows[passed], np.full(candidates.shape, _NONE)
        similar[rows, np.arange(len(rows)) - rows.searchsorted(rows)] = others[passed]
        return similar

    def _count_matches(self, group: _Group, rows: Integers, others: Integers) -> Integers:
        from tokenmill.curation.kernels.sketches import count_matches

        sketches, matches = self._sketches(group.corpus), np.empty(len(rows), np.int64)
        rows_wanted, rows = np.unique(rows, return_inverse=True)
        ours = sketches.read(group.start + rows_wanted)
        wanted, others = np.unique(others, return_inverse=True)
        for first in range(0, len(wanted), _SKETCHES_AT_ONCE):
            theirs = sketches.read(wanted[first : first + _SKETCHES_AT_ONCE])
            pairs = np.flatnonzero((first <= others) & (others < first + len(theirs)))
            matches[pairs] = count_matches(ours, rows[pairs], theirs, others[pairs] - first)
        return matches

    def _continued(
        self, kept: _Kept, positions: Integers, similar: Integers, sketches: Integers
    ) -> tuple[Integers, _Kept]:
        from tokenmill.curation.kernels.sketches import keep_in_order

        originals = keep_in_order(positions, similar, sketches, *kept, self.least_matches)
        stays = originals == positions
        recent = np.concatenate([kept.recent, sketches[stays]])[-RECENT:].copy()
        return originals, _Kept(np.concatenate([kept.positions, positions[stays]]), recent)

    def _sketches(self, corpus: str) -> SharedRows:
        return SharedRows(self.scratch, f"sketches-{corpus}", SKETCH_WIDTH)

    def _ancestors(self, corpus: str) -> SharedRows:
        """These lead from each document towards its root. Only a root's leads to itself."""
        return SharedRows(self.scratch, f"ancestors-{corpus}", 1)


def _first_equal(keys: Integers) -> Integers:
    """Give each key the index at which it first occurs."""
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[numbers]


def _highest_within(parents: Integers, start: int) -> Integers:
    """Follow the parents of a group's rows to a root, or to the first in an earlier group."""
    while True:
        higher = np.where(parents < start, parents, parents[np.maximum(parents - start, 0)])
        if np.array_equal(higher, parents):
            return parents
        parents = higher


def _roots_above(positions: Integers, ancestors: SharedRows) -> Integers:
    """Each step reaches a root or an earlier group, so a long chain takes few of them."""
    roots, numbers = np.unique(positions, return_inverse=True)
    climbing = np.arange(len(roots))
    while len(climbing):
        wanted, places = np.unique(roots[climbing], return_inverse=True)
        higher = ancestors.read(wanted)[places, 0]
        has_moved = higher != roots[climbing]
        roots[climbing], climbing = higher, climbing[has_moved]
    return roots[numbers]
