import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from forked import Job
from lab import NETLAB

#: Transports, and numbers of servers. Over TCP every node is a host of its own, and servers add.
LAYOUTS = [("shm", 2), ("tcp", 0), ("tcp", 2)]


@pytest.fixture(scope="module", autouse=True)
def _one_blas_thread():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield


@pytest.fixture
def plain_job():
    with contextlib.ExitStack() as jobs:
        yield lambda *size, **options: jobs.enter_context(Job(*size, **options))


@pytest.fixture(params=LAYOUTS, ids=lambda layout: "{}-{}".format(*layout))
def job(request, plain_job):
    """Makes jobs of so many workers, and runs the test once for each layout."""
    transport, servers = request.param
    return lambda workers, **options: plain_job(workers, servers, transport=transport, **options)


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    source = Path(__file__).with_name("shim.c")
    subprocess.check_call([os.getenv("CC", "cc"), "-shared", "-fPIC", source, "-o", library])
    return str(library)


@pytest.fixture(scope="session")
def netlab():
    """Skips the test where namespaces cannot be made."""
    trial = subprocess.run([NETLAB, "1", "none", "true"], capture_output=True, text=True)
    assert trial.returncode in (0, 125), trial.stderr
    if trial.returncode:
        pytest.skip(trial.stderr.strip())
