"""StepMesh programs push the same tensors again and again. Both roles run this script."""

import os

import torch
from common import equal, raises
from torch.multiprocessing.reductions import StorageWeakRef

import fserver_lib as f

LAST = 99


def attend():
    x, y = torch.zeros(4), torch.zeros(4)

    def start(key=1):
        return f.push_pull([x], [key], [y], [0])

    def check_rounds(key=1):
        for turn in range(3):
            x.fill_(turn)
            began = f.get_nanosecond()
            f.wait(handler := start(key))
            equal(y, x + key)
            assert f.fetch_trace(handler)[0] >= began
        return handler

    earlier = check_rounds()
    trace = f.fetch_trace(earlier)
    check_rounds(key=2)
    for handler in (start(), start(), earlier):  # Two at once, and one that ended long ago.
        f.wait(handler)
    assert f.fetch_trace(earlier) == trace

    for change in (
        lambda tensor: tensor.set_(torch.zeros(4)),
        lambda tensor: tensor.resize_(1000),
        lambda tensor: tensor.resize_(2),
        lambda tensor: tensor.untyped_storage().resize_(1 << 20),
        lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)),
    ):
        change(x), change(y)
        check_rounds()

    x.fill_(-1)
    failed = start()
    for _ in range(2):
        with raises(RuntimeError, "int32"):
            f.wait(failed)
        check_rounds()

    # Memory goes when the program drops it, however often it was used.
    x, y = torch.zeros(4), torch.zeros(4)
    check_rounds()
    memory = [StorageWeakRef(x.untyped_storage()), StorageWeakRef(y.untyped_storage())]
    x = y = None
    assert all(storage.expired() for storage in memory)

    x, y = torch.zeros(4), torch.zeros(4)
    for key in range(100, 400):  # More different calls than are remembered.
        check_rounds(key)
    f.wait(start(LAST))


def serve():
    key = None
    while key != LAST:
        [(handler, [x], [key])] = f.get_batch()
        if x[0] < 0:
            with raises(RuntimeError, "int32"):
                f.respond([x.double()], handler)
        else:
            f.respond([x + key], handler)


f.init()
serve() if os.environ["PUSHMESH_ROLE"] == "server" else attend()
f.stop()
print("passed")
