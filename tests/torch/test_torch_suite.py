"""The tests of torch.distributed that ship with torch: all that it runs on Gloo without a GPU.

With TORCH_SUITE_BACKEND=gloo they run on Gloo instead.
"""

import os
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pushmesh.torch import _job
from torch_jobs import DEADLINE, run_job

BACKEND = os.environ.get("TORCH_SUITE_BACKEND", "pushmesh")

# Its decorators choose the tests as it is imported.
with mock.patch.dict(os.environ, BACKEND="gloo", WORLD_SIZE="4"):
    from torch.testing._internal.distributed import distributed_test as suite

#: These expect the words of Gloo's error. Here they expect ours, which name all missing ranks.
OWN_WORDING = {
    "test_barrier_timeout_full_group": "timed out after 1 s, waiting for workers 1-3",
    "test_barrier_timeout_global": "timed out after 1 s, waiting for workers 1-3",
    "test_barrier_timeout_group": "timed out after 5 s",
    "test_monitored_barrier_failure_order": "timed out after 2 s, waiting for workers 2-7",
    "test_monitored_barrier_gloo": "timed out after 2 s, waiting for worker 1 ",
    "test_monitored_barrier_gloo_rank_0_timeout": "timed out .* waiting for workers 1-3",
    "test_monitored_barrier_gloo_subgroup": "timed out after 0.1 s, waiting for worker 1 ",
    "test_monitored_barrier_wait_all_ranks": "timed out after 0.1 s, waiting for workers 1-7",
}


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    __test__ = False


class LikeGloo(str):
    """A backend's name that takes Gloo's branch in the body of a test."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def layers(name):
    """The test's decorators, and the test itself."""
    test = getattr(Case, name)
    while test:
        yield test
        test = getattr(test, "__wrapped__", None)


def decorated_with(name, suffix):
    return any(each.__code__.co_qualname.split(".")[0].endswith(suffix) for each in layers(name))


def runs_on_cpu(name):
    """Those that are switched off only for what this backend has, or this file does, count too."""
    reasons = {getattr(each, "__unittest_skip_why__", None) for each in layers(name)} - {None}
    moot = all(reason.startswith(("Only MPI supports", "Requires file://")) for reason in reasons)
    return not decorated_with(name, "_gpu") and (moot if BACKEND == "pushmesh" else not reasons)


NAMES = [name for name in dir(Case) if name.startswith("test_") and runs_on_cpu(name)]


def run_as_rank(rank, name, folder):
    # It takes the backend from here, or names Gloo; and its barrier polls only every 0.1 s.
    suite.BACKEND, new_group = LikeGloo(BACKEND), dist.new_group
    dist.new_group = lambda *args, **named: new_group(*args, **named | {"backend": BACKEND})
    pauses = {0.1: 0.01}
    suite.time = SimpleNamespace(time=time.time, sleep=lambda s: time.sleep(pauses.get(s, s)))
    suite.Barrier.sync.__func__.__defaults__ = (None, DEADLINE)
    # One test gives a new world 1 s, which is meant for its barrier and not for the meeting.
    join = _job._join
    _job._join = lambda store, rank, size, _: join(store, rank, size, DEADLINE)

    case = Case(name)
    case.rank, case.file_name = rank, str(folder / "store")
    if name in OWN_WORDING and BACKEND == "pushmesh":
        case.assertRaisesRegex = lambda kind, _: pytest.raises(kind, match=OWN_WORDING[name])
    size, timeout = int(case.world_size), timedelta(seconds=DEADLINE)
    dist.init_process_group(BACKEND, case.init_method, timeout, size, rank)
    torch.manual_seed(1234)
    getattr(Case, name)(case)
    case._barrier()
    dist.destroy_process_group()


def test_the_suite_was_found():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_suite(name, tmp_path):
    for folder in ("barrier", "test_dir", "init_dir"):
        (tmp_path / folder).mkdir()
    workers = 8 if decorated_with(name, "small_worldsize") else 4
    variables = {"TEMP_DIR": tmp_path, "BACKEND": BACKEND}
    run_job(lambda rank: run_as_rank(rank, name, tmp_path), workers, **variables)
