"""What the library allocates is copied by fork, as any array is. Only `alloc` memory is shared."""

import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from pushmesh import Server, Worker
from python_jobs import DEADLINE

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_child(function: Callable[[], object]) -> None:
    child = FORK.Process(target=function)
    child.start()
    child.join(DEADLINE)
    assert child.exitcode == 0


@pytest.fixture(params=["allgather", "alltoall", "request", "pull"])
def result_of(request: pytest.FixtureRequest, job: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Gives a function that has the library allocate a result full of its argument's value."""
    *workers, server = job(2, 1).join(Worker, Worker, Server)

    def make(x: np.ndarray) -> Any:
        if request.param == "pull":
            table = workers[0].table(f"t{int(x[0])}", x.size, dense=True)
            return table.push_pull(None, x)
        if request.param == "request":
            op = workers[0].push_pull_async([x], [])
            received = server.receive(DEADLINE)
            tensor = received.tensors[0]
            received.respond()
            op.wait(DEADLINE)
            return tensor
        ops = [getattr(worker, f"{request.param}_async")(x) for worker in workers]
        results = [op.wait(DEADLINE) for op in ops]
        return results[0]

    return lambda x: np.from_dlpack(make(x))


@pytest.mark.parametrize("size", [16, 1 << 12, 1 << 20])
def test_each_side_of_a_fork_has_its_own_result(result_of: Any, size: int) -> None:
    results = [result_of(np.full(size, 1, np.float32))]
    go = FORK.Event()

    def check_later() -> None:
        assert go.wait(DEADLINE)
        assert (results[0] == 1).all()

    checkpoint = FORK.Process(target=check_later, daemon=True)
    checkpoint.start()
    for step in 2, 3:
        results.clear()
        results.append(result_of(np.full(size, step, np.float32)))
    go.set()
    checkpoint.join(DEADLINE)
    assert checkpoint.exitcode == 0

    def overwrite_and_free() -> None:
        results[0].fill(-1)
        in_child(lambda: results[0].fill(-2))
        assert (results[0] == -1).all()
        results.clear()

    in_child(overwrite_and_free)
    assert (results[0] == 3).all()
    assert (result_of(np.full(size, 4, np.float32)) == 4).all()


def test_alloc_memory_stays_shared() -> None:
    with Worker() as worker:
        shared = np.from_dlpack(worker.alloc(1000, "float32"))
        in_child(lambda: shared.fill(7))
        assert (shared == 7).all()
