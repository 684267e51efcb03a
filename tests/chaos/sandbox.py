"""Keeps a trial apart from the rest of the machine, and finds what it leaves behind."""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import tempfile
from pathlib import Path

from forked import libc

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
PR_SET_CHILD_SUBREAPER = 36
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

#: torch's OpenMP makes such a file in each process, and removes it only in an ordinary exit.
OPENMP_FILE = "__KMP_REGISTERED_LIB_"


def _enter_namespaces():
    """Gives this process a loopback and a /dev/shm of its own, unless the system forbids it."""
    user, group = os.getuid(), os.getgid()
    if libc.unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET) != 0:
        return False
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    return libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, None) == 0


def namespaces_work():
    """Tries in a child, because some systems let a process in and then refuse it everything."""
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if _enter_namespaces() else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _shared_memory():
    return {path for path in Path("/dev/shm").iterdir() if not path.name.startswith(OPENMP_FILE)}


def remove_openmp_file(pid):
    Path(f"/dev/shm/{OPENMP_FILE}{pid}_{os.getuid()}").unlink(missing_ok=True)


@contextlib.contextmanager
def sandbox(namespaces):
    if namespaces:
        assert _enter_namespaces()
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1)  # What a node leaves running becomes our child.
    shared = _shared_memory()
    with tempfile.TemporaryDirectory(prefix="pushmesh-chaos-") as folder:
        os.chdir(folder)
        tempfile.tempdir = os.environ["TMPDIR"] = os.environ["HOME"] = folder
        try:
            yield
        finally:
            orphans = _end_orphans()
        assert not orphans, f"processes are left: {orphans}"
        files = {*Path(folder).iterdir(), *_shared_memory()} - shared
        assert not files, f"files are left: {sorted(map(str, files))}"


def _end_orphans():
    """Kills this process's children, and returns their pids."""
    found = []
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            for status in Path("/proc").glob("[0-9]*/status"):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    if f"\nPPid:\t{os.getpid()}\n" in status.read_text():
                        found.append(int(status.parent.name))
                        os.kill(found[-1], signal.SIGKILL)
                        os.waitpid(found[-1], 0)
    return found
