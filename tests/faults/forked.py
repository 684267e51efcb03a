"""Jobs whose nodes are processes forked from this one, which therefore holds no node itself.

A fork takes milliseconds, so a test can afford hundreds of jobs. Each process that returns checks
that it has left no descriptor, mapping or thread behind.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from pathlib import Path

import pushmesh

#: Seconds after which a test gives up on something that should happen at once.
DEADLINE = 60

#: For jobs in which a node falls silent. Any other loss has to be noticed without the time-out.
SHORT_PEER_TIMEOUT = 1.5

#: The C library, and shim.c if it was preloaded.
libc = ctypes.CDLL(None, use_errno=True)


def wait_until(condition, describe=lambda: "the condition never came true", seconds=DEADLINE):
    """Polls for something that has no event to wait on."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.002)


def descriptors(pid="self"):
    targets = []
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(entry))
    return sorted(targets)


def holdings():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": descriptors(),
        "shared memory": [line for line in maps if "memfd:" in line],
        # The kernel merges anonymous mappings, so only the shim can count those.
        "mappings": libc.shim_mappings() if hasattr(libc, "shim_mappings") else None,
        "threads": len(os.listdir("/proc/self/task")),
    }


def _changes(before, after):
    def news(old, new):
        return [each for each in new if each not in old] if isinstance(new, list) else new - old

    changed = [name for name in before if before[name] != after[name]]
    return f"it has left behind { ({name: news(before[name], after[name]) for name in changed}) }"


def outcome_of(call, *arguments, **keywords):
    """What `call` returns, or its error, without the frames that would keep tensors alive."""
    try:
        return call(*arguments, **keywords)
    except pushmesh.Error as error:
        return pickle.loads(pickle.dumps(error))


def assert_lost(error, *nodes):
    """`nodes` are pairs of role and rank, one of which the error must name."""
    assert isinstance(error, pushmesh.PeerLost), repr(error)
    assert (error.role, error.rank) in nodes, error
    assert f"{error.role} {error.rank}" in str(error), error


class Parent:
    """What a process sees of the test."""

    def __init__(self, connection):
        self._connection = connection
        self.hear = connection.recv
        self.has_spoken = connection.poll

    def tell(self, value=None):
        self._connection.send(("said", value))


class Process:
    """Runs `body(parent)` in a child."""

    def __init__(self, name, body):
        self.name = name
        self._status = None
        self._connection, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                theirs.send(("returned", pickle.loads(self._run(body, Parent(theirs)))))
                os._exit(0)
            except BaseException:
                theirs.send(("raised", traceback.format_exc()))
            finally:
                os._exit(1)
        theirs.close()

    @staticmethod
    def _run(body, parent):
        libc.prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: not even a frozen one outlives the test.
        # A shell that starts the tests in the background makes them ignore Ctrl-C.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.freeze()
        before = holdings()
        result = pickle.dumps(body(parent))
        gc.collect()
        # Sooner than the test would take this process for hanging.
        wait_until(lambda: holdings() == before, lambda: _changes(before, holdings()), DEADLINE / 4)
        return result

    def _receive(self, wanted):
        assert self._connection.poll(DEADLINE), f"{self.name} hangs"
        try:
            kind, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"{self.name} ended with status {self.wait()}") from None
        assert kind == wanted, f"{self.name} {kind}: {value}"
        return value

    def hear(self):
        return self._receive("said")

    def tell(self, value=None):
        self._connection.send(value)

    def fileno(self):
        return self._connection.fileno()

    def kill(self):
        """Returns what it had said that nobody has heard yet."""
        self.signal(signal.SIGKILL)
        unheard = []
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                kind, value = self._connection.recv()
                assert kind == "said", f"{self.name} {kind}: {value}"
                unheard.append(value)
        assert self.wait() == -signal.SIGKILL, f"{self.name} ended with status {self.wait()}"
        return unheard

    def result(self):
        value = self._receive("returned")
        assert self.wait() == 0
        return value

    def wait(self):
        """The exit status, or minus the signal."""
        if self._status is None:
            ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
            wait_until(
                lambda: os.waitid(os.P_PID, self.pid, ended), lambda: f"{self.name} lives on"
            )
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def signal(self, number):
        if self._status is None:
            os.kill(self.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def wait_asleep(self):
        """Or until it has ended."""
        stat = Path(f"/proc/{self.pid}/stat")
        wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] in "SZ")

    def close(self):
        self.signal(signal.SIGKILL)
        self.wait()
        self._connection.close()


class Job(contextlib.ExitStack):
    """A scheduler, and the processes that a test adds. All are gone when it ends."""

    def __init__(self, workers, servers, host="127.0.0.1", **options):
        super().__init__()
        self.workers, self.servers = workers, servers
        # Longer than the test's own patience, so that no time-out can pass for the right error.
        patient = dict.fromkeys(["join_timeout", "peer_timeout", "timeout"], 10 * DEADLINE)
        self.options = {"workers": workers, "servers": servers} | patient | options

        def schedule(parent):
            with pushmesh.Scheduler(scheduler=f"{host}:0", **self.options | patient) as scheduler:
                parent.tell(scheduler.address)
                return outcome_of(scheduler.wait)

        self.scheduler = self.fork("the scheduler", schedule)
        self.options["scheduler"] = self.scheduler.hear()

    def fork(self, name, body):
        return self.enter_context(contextlib.closing(Process(name, body)))

    def node(self, role, rank, **options):
        """Joins the job. Only a forked process calls this."""
        kind = {"worker": pushmesh.Worker, "server": pushmesh.Server}[role]
        return kind(**self.options | {"rank": rank} | options)

    def start(self, role, rank, body, **options):
        """Runs `body(node, parent)` in a process, and then closes the node."""

        def run(parent):
            with self.node(role, rank, **options) as node:
                return body(node, parent)

        return self.fork(f"{role} {rank}", run)

    def start_all(self, role, body):
        count = self.workers if role == "worker" else self.servers
        return [self.start(role, rank, body) for rank in range(count)]
