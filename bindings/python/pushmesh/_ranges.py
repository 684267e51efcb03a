"""Lists of pages, prepared once and then chosen from by index."""

from typing import Self

from . import _native


class Ranges(_native.RangesBase):
    """An immutable list of pages in registered memory, here or at a peer.

    Each of `entries` is one page, `(key, offset, size)`, or several, `(key, offset, size, stride,
    count)`, in bytes. They may also be the rows of an array. Pages are numbered in their order.

    `ranges[indices]` is a Selection, by an integer, a slice, or a list or array of integers. A
    negative index is an error, since block tables are padded with those. So are floats and
    booleans. The Selection has its own copy of the indices.
    """

    __slots__ = ()
    __iter__ = None

    @classmethod
    def pages(
        cls, key: int, size: int, count: int, *, offset: int = 0, stride: int | None = None
    ) -> Self:
        """Returns `count` pages of `size` bytes, which start `stride` (by default `size`) apart."""
        return cls([(key, offset, size, size if stride is None else stride, count)])

    def __repr__(self) -> str:
        return f"<pushmesh.Ranges of {len(self)} pages>"
