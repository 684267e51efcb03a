"""The floor for N workers and N servers: each tensor is copied once, with no library in between.

Usage: bare_copies.py N PUSH_BYTES PULL_BYTES SECONDS. As in `pushmesh bench exchange`, a sender has
one source, and a buffer at each receiver. Each core copies for its share of the senders.
"""

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def copy_on(core: int) -> float:
    """Returns bytes a second. NumPy copies without the GIL."""
    os.sched_setaffinity(0, {core})
    sources = [np.ones(size, np.uint8) for size in sizes for _ in range(nodes // len(cores))]
    pairs = [(source.copy(), source) for source in sources for _ in range(nodes)]
    ready.wait()
    copied, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for target, source in pairs:
            np.copyto(target, source)
            copied += source.nbytes
    return copied / elapsed


nodes, *sizes = map(int, sys.argv[1:4])
seconds, cores = float(sys.argv[4]), os.sched_getaffinity(0)
ready = threading.Barrier(len(cores))
with ThreadPoolExecutor(len(cores)) as threads:
    print(json.dumps({"bytes_per_second": sum(threads.map(copy_on, cores))}))
