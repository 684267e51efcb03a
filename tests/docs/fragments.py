"""Runs a fragment of Python on real nodes, with the names that it takes as given."""

import asyncio

import numpy as np

import pushmesh
from free_ports import free_address
from python_jobs import DEADLINE, in_thread


def execute(code, **names):
    """Returns the names, with those that the code has made."""
    names |= {"asyncio": asyncio, "np": np, "pushmesh": pushmesh}
    exec(code, names)
    return names


def execute_together(*runs):
    """Each run is code and its names, and has a thread of its own."""
    threads = [in_thread(execute, code, **names) for code, names in runs]
    return [thread.result(DEADLINE) for thread in threads]


def on_this_host(script):
    return script.replace("head:7100", free_address())
