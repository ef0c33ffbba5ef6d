"""Which heads, and which rows of a weight, each tensor-parallel rank takes."""

from dataclasses import dataclass


def share(count: int, rank: int, ranks: int) -> range:
    """Returns a rank's part of an even split, larger parts first: 9 over 4 is 3, 2, 2, 2."""
    each, extra = divmod(count, ranks)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


@dataclass(frozen=True)
class Cut:
    """A rank's part of `total` equal units, such as heads or vocabulary entries."""

    total: int
    held: range
    owned: range  # within `held`; every unit has exactly one owner
    overlaps: bool = False  # whether some unit is held by several ranks

    @classmethod
    def even(cls, total: int, rank: int, ranks: int) -> "Cut":
        units = share(total, rank, ranks)
        return cls(total, units, units)

    def in_rows(self, rows: int) -> "Cut":
        """Converts the cut from units to rows, for a dimension of `rows` rows in all."""
        return self.times(rows // self.total)

    def times(self, width: int) -> "Cut":
        """Converts the cut from units to rows, where each unit has `width` rows."""
        held, owned = (range(r.start * width, r.stop * width) for r in (self.held, self.owned))
        return Cut(self.total * width, held, owned, self.overlaps)

    def in_blocks(self, size: int) -> "Cut":
        """Converts the cut from rows to the blocks that hold them. A block's first row owns it."""
        held = range(self.held.start // size, -(-self.held.stop // size))
        owned = range(-(-self.owned.start // size), -(-self.owned.stop // size))
        return Cut(self.total // size, held, owned)


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and the key-value heads that they read."""

    query: Cut
    key_value: Cut

    @classmethod
    def of(cls, heads: int, kv_heads: int, rank: int, ranks: int) -> "HeadShare":
        query = Cut.even(heads, rank, ranks)
        group = heads // kv_heads
        start, stop = query.held.start, query.held.stop
        held = range(start // group, -(-stop // group))
        owned = range(-(-start // group), held.stop)  # those whose first query head is here
        overlaps = any(share(heads, other, ranks).start % group for other in range(ranks))
        return cls(query, Cut(kv_heads, held, owned, overlaps))

    @property
    def padding(self) -> tuple[int, int]:
        """How many zero query heads to add before and after, so each kv head has equally many."""
        if len(self.key_value.held) == 1:
            return 0, 0
        group = self.query.total // self.key_value.total
        return self.query.held.start % group, -self.query.held.stop % group
