"""Cuts links from inside the process that owns their sockets, which needs no privilege.

The kernel does the rest as it would for a real network: it sends the reset, or retransmits into the
silence, and delivers the backlog if the link heals.
"""

import contextlib
import ctypes
import os
import socket
import stat
import struct

from forked import libc

SO_ATTACH_FILTER, SO_DETACH_FILTER = 26, 27

#: A socket filter of one instruction, which accepts no byte of any packet.
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))


def _sockets():
    """Yields a duplicate of each socket, since its owner may close the original at any time."""
    for number in os.listdir("/proc/self/fd"):
        try:
            if not stat.S_ISSOCK(os.fstat(int(number)).st_mode):
                continue
            duplicate = os.dup(int(number))
        except OSError:
            continue
        if stat.S_ISSOCK(os.fstat(duplicate).st_mode):
            with socket.socket(fileno=duplicate) as each:
                yield each
        else:
            os.close(duplicate)


def _identity(each):
    """What both ends of a connection call it, or None. A listening TCP socket has only its port."""
    with contextlib.suppress(OSError):
        if each.family == socket.AF_UNIX:
            peer = struct.unpack("i", each.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
            named = each.getsockname() or each.getpeername()  # Socket pairs are no links.
            return ("shm", *sorted([os.getpid(), peer])) if named else None
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return ("listener", each.getsockname()[1])
        return ("tcp", *sorted([each.getsockname()[1], each.getpeername()[1]]))
    return None


def connections():
    return {_identity(each) for each in _sockets()} - {None}


def reset(chosen):
    for each in _sockets():
        if _identity(each) not in chosen:
            continue
        if each.family == socket.AF_UNIX:
            each.shutdown(socket.SHUT_RDWR)
        else:  # Connecting to AF_UNSPEC aborts a connection, and both ends get ECONNRESET.
            assert libc.connect(each.fileno(), bytes(16), 16) == 0, ctypes.get_errno()


def silence(chosen):
    """Drops all packets that come to these TCP sockets."""
    program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
    for each in _sockets():
        if _identity(each) in chosen:
            each.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


def heal():
    for each in _sockets():
        with contextlib.suppress(FileNotFoundError):  # It has no filter.
            each.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)
