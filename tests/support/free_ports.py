"""Ports for programs that must be told theirs before they listen."""

import socket


def free_port():
    """For a minute the kernel gives it to nobody else, such as a test that runs beside this one.

    That is because a connection at it is in TIME_WAIT. A listener with SO_REUSEADDR can still bind.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def free_address():
    return f"127.0.0.1:{free_port()}"
