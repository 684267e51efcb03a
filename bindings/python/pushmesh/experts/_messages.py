"""The two requests that a dispatcher sends, and their metadata, which is 64-bit integers."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.intp]

#: A layer, and an expert's number in it.
ExpertId: TypeAlias = tuple[int, int]

#: The tag of a request that has no tensors. Its reply lists the server's experts.
LIST_EXPERTS = int.from_bytes(b"moe-list", "big")

#: The tag of a request that pushes rows, and pulls each expert's outputs in turn.
RUN_EXPERTS = int.from_bytes(b"moe-rows", "big")


def encode_list(experts: Iterable[ExpertId]) -> bytes:
    return np.array([(LIST_EXPERTS, 0), *experts], np.int64).tobytes()


def decode_list(meta: bytes) -> frozenset[ExpertId]:
    """A server that does not run `serve` may answer anything, and has no experts."""
    if len(meta) % 16 or not meta.startswith(encode_list([])):
        return frozenset()
    return frozenset(map(tuple, np.frombuffer(meta, np.int64).reshape(-1, 2)[1:].tolist()))


def encode_run(layer: int, experts: list[int], counts: list[int], rows: Indices) -> bytes:
    """`rows` indexes the pushed tensor: `counts[0]` rows for `experts[0]`, and so on."""
    return np.array([layer, len(experts), *experts, *counts], np.int64).tobytes() + rows.tobytes()


def decode_run(meta: bytes) -> Iterator[tuple[ExpertId, Indices]]:
    """Yields each expert with the indices of its rows."""
    numbers = np.frombuffer(bytearray(meta), np.int64)  # torch views only writable arrays.
    layer, size = numbers[:2].tolist()
    start = 2 + 2 * size
    header = numbers[2:start].tolist()
    for expert, count in zip(header[:size], header[size:], strict=True):
        yield (layer, expert), numbers[start : start + count]
        start += count
