"""Every operation, on contents that differ by rank and by step, and the exact results."""

import dataclasses
from collections.abc import Callable

import numpy as np

import pushmesh
from forked import outcome_of

WIDTH = 8

#: Rows that ride in a message, and rows that need transfers of several pieces.
SMALL, LARGE = 2, 5000

COLLECTIVES = [
    "allreduce", "ring", "reduce", "reduce_scatter", "broadcast", "allgather", "gather", "scatter",
    "alltoall", "group_barrier",
]  # fmt: skip
WITH_SERVERS = ["exchange", "store"]

#: Ways to get an int64 matrix of so many rows.
MEMORIES = {
    "ordinary": lambda _, rows: np.empty((rows, WIDTH), np.int64),
    "alloc": lambda worker, rows: np.from_dlpack(worker.alloc((rows, WIDTH), "int64")),
    "transposed": lambda _, rows: np.empty((WIDTH, rows), np.int64).T,
    "sliced": lambda _, rows: np.empty((rows, 2 * WIDTH), np.int64)[::-1, 1::2],
    "unaligned": lambda _, rows: np.ndarray((rows, WIDTH), np.int64, bytearray(64 * rows + 1), 1),
}


def operations(servers):
    return [*COLLECTIVES, "barrier", "send_recv", *(WITH_SERVERS if servers else [])]


@dataclasses.dataclass
class Call:
    """A call of the library that has yet to be made."""

    method: Callable
    arguments: tuple = ()
    keywords: dict = dataclasses.field(default_factory=dict)
    out: np.ndarray | None = None
    expected: np.ndarray | None = None

    def start(self, **keywords):
        """Returns a function that waits, and gives None for the right result or else the error."""
        method = getattr(self.method.__self__, f"{self.method.__name__}_async")
        op = outcome_of(method, *self.arguments, **self.keywords | keywords)
        return lambda: op if isinstance(op, pushmesh.Error) else self._judge(outcome_of(op.wait))

    def run(self):
        return self._judge(outcome_of(self.method, *self.arguments, **self.keywords))

    def _judge(self, outcome):
        if isinstance(outcome, pushmesh.Error):
            return outcome
        if self.expected is not None:
            assert np.array_equal(self.out, self.expected), f"{self.method.__name__} is wrong"
        return None


def run(calls):
    """Makes the calls of one operation, the last in its blocking form. Returns their outcomes."""
    waits = [call.start() for call in calls[:-1]]
    last = calls[-1].run()
    return [*(wait() for wait in waits), last]


class Workload:
    """One worker's side. All workers ask for the same operations in the same order.

    After a regroup, they give the `members` and agree on a `step`, and there is no table.
    """

    def __init__(self, worker, members=None, step=0):
        self._members = list(members or range(worker.num_workers))
        self._worker, self._size = worker, len(self._members)
        self._rank, self._index = worker.rank, self._members.index(worker.rank)
        self._step = step
        self._totals = {}
        if worker.num_servers and members is None:
            self._table = worker.table("t", WIDTH, dtype="int64", update="add", consistency="sync")

    def calls(self, name, rows, memory="ordinary"):
        self._step += 1
        self._root = self._members[self._step % self._size]
        self._memory = MEMORIES[memory]
        return getattr(self, f"_{name}")(rows)

    def perform(self, names, rows, memory="ordinary"):
        """Runs operations that must succeed."""
        for name in names:
            for error in run(self.calls(name, rows, memory)):
                if error is not None:
                    raise error

    def start_all(self, rows, memory="ordinary", **keywords):
        """Starts every operation. Returns a function that gives each one's list of errors."""
        waits = {
            name: [call.start(**keywords) for call in self.calls(name, rows, memory)]
            for name in operations(self._worker.num_servers)
        }
        return lambda: {name: [e for wait in waits[name] if (e := wait())] for name in waits}

    def _values(self, rank, rows, first=0):
        elements = np.arange(first * WIDTH, (first + rows) * WIDTH).reshape(rows, WIDTH)
        return (elements + (self._step << 32)) * (2 * rank + 1)

    def _sum(self, rows, first=0):
        return self._values(0, rows, first) * sum(2 * rank + 1 for rank in self._members)

    def _joined(self, rows, first=0):
        return np.concatenate([self._values(rank, rows, first) for rank in self._members])

    def _own(self, rows):
        tensor = self._memory(self._worker, rows)
        tensor[:] = self._values(self._rank, rows)
        return tensor

    def _blank(self, rows):
        tensor = self._memory(self._worker, rows)
        tensor[:] = -1
        return tensor

    def _into(self, expected, method, *arguments):
        """A call with `out`, which None leaves out."""
        out = None if expected is None else self._blank(len(expected))
        return [Call(method, arguments, {"out": out}, out, expected)]

    def _allreduce(self, rows, schedule="auto"):
        x = self._own(rows)
        return [Call(self._worker.allreduce, (x,), {"schedule": schedule}, x, self._sum(rows))]

    def _ring(self, rows):
        return self._allreduce(rows, "ring")

    def _reduce(self, rows):
        expected = self._sum(rows) if self._rank == self._root else None
        return self._into(expected, self._worker.reduce, self._own(rows), self._root)

    def _reduce_scatter(self, rows):
        expected = self._sum(rows, self._index * rows)
        return self._into(expected, self._worker.reduce_scatter, self._own(self._size * rows))

    def _broadcast(self, rows):
        x = self._own(rows)
        return [
            Call(self._worker.broadcast, (x, self._root), {}, x, self._values(self._root, rows))
        ]

    def _allgather(self, rows):
        return self._into(self._joined(rows), self._worker.allgather, self._own(rows))

    def _gather(self, rows):
        expected = self._joined(rows) if self._rank == self._root else None
        return self._into(expected, self._worker.gather, self._own(rows), self._root)

    def _scatter(self, rows):
        whole = self._own(self._size * rows) if self._rank == self._root else None
        expected = self._values(self._root, rows, self._index * rows)
        return self._into(expected, self._worker.scatter, whole, self._root)

    def _alltoall(self, rows):
        expected = self._joined(rows, self._index * rows)
        return self._into(expected, self._worker.alltoall, self._own(self._size * rows))

    def _barrier(self, _):
        return [Call(self._worker.barrier)]

    def _group_barrier(self, _):
        return [Call(self._worker.barrier, (), {"group": self._worker.group(self._members)})]

    def _send_recv(self, rows):
        left, right = (self._members[(self._index + way) % self._size] for way in (-1, 1))
        out = self._blank(rows)
        return [
            Call(self._worker.send, (self._own(rows), right, self._step)),
            Call(self._worker.recv, (out, left, self._step), {}, out, self._values(left, rows)),
        ]

    def _exchange(self, rows):
        calls = []
        for server in range(self._worker.num_servers):
            x, y = self._own(rows), self._blank(rows)
            calls.append(Call(self._worker.push_pull, ([x], [y], server), {}, y, x + server + 1))
        return calls

    def _store(self, rows):
        total = self._totals[rows] = self._totals.get(rows, 0) + self._sum(rows)
        keys = np.arange(rows) + (rows << 32)
        return self._into(total, self._table.push_pull, keys, self._own(rows))


def is_given_up(error):
    lost = isinstance(error, pushmesh.PeerLost) and error.role == "scheduler"
    return lost and "close it, and open another" in str(error)


def serve(server, _parent=None):
    """Answers until every worker has gone or it is given up. Returns the errors that it met."""

    def answer():
        with server.receive() as request:
            request.respond([np.from_dlpack(request.tensors[0]) + server.rank + 1])

    errors = []
    while not isinstance(error := outcome_of(answer), pushmesh.Finished):
        errors += [error] if error else []
        if is_given_up(error):
            break
    return errors
