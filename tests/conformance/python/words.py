"""The driver's objects and verbs, and the values of its lines."""

import ctypes
from functools import cache

import numpy as np

import pushmesh

objects = {}
VERBS = {}


def verb(function):
    VERBS[function.__name__.rstrip("_")] = function
    return function


def hexadecimal(buffer):
    return "x" + bytes(buffer).hex()


def listed(items):
    return ",".join(map(str, items))


def sizes(text):
    return tuple(int(size) for size in text.split("x") if size)


def describe(tensor):
    return f"{tensor.dtype}/{'x'.join(map(str, tensor.shape))}"


def _integers(text):
    return [int(item) for item in text.split(",") if item]


def _bytes(text):
    return bytes.fromhex(text[1:])


_READERS = {
    **dict.fromkeys(("server", "tag", "priority", "min_workers", "root", "to", "from"), int),
    **dict.fromkeys(("timeout", "prescale", "postscale"), float),
    **dict.fromkeys(("servers", "workers", "keys", "push_keys", "pull_keys", "splits"), _integers),
    **dict.fromkeys(("meta", "message"), _bytes),
    "stream": lambda text: pushmesh.cuda.Stream(int(text), 0),
    "device": "{}:0".format,
    **dict.fromkeys(("rows", "known"), _integers),
    **dict.fromkeys(("allow_short", "prepare", "echo"), lambda text: text == "1"),
}


@cache
def _allocator():
    """A job of one, whose tensors can have the dtypes that NumPy lacks."""
    return pushmesh.Worker()


class Memory:
    """A tensor of a command, and the bytes under it."""

    def __init__(self, text):
        if text.startswith("@"):
            self.tensor, self._bytes = objects[text[1:]], b""
            return
        dtype, shape, data, *strides = text.split("/")
        if dtype in np.sctypeDict:
            self._bytes = bytearray(_bytes(data))
            steps = [step * np.dtype(dtype).itemsize for step in sizes("".join(strides))] or None
            self.tensor = np.ndarray(sizes(shape), dtype, self._bytes, strides=steps)
        else:
            self.tensor = _allocator().alloc(sizes(shape), dtype)
            self._bytes = (ctypes.c_char * self.tensor.nbytes).from_buffer(self.tensor)
            self._bytes.raw = _bytes(data)

    def copy_from(self, other):
        self._bytes[:] = bytes(other._bytes)

    def contents(self):
        return hexadecimal(self._bytes)


class Command(dict):
    """The words after the verb."""

    def __init__(self, words):
        super().__init__(word.split("=", 1) for word in words)

    @property
    def on(self):
        return objects[self["on"]]

    def value(self, key):
        if key not in self:
            return None
        if key == "group":
            return self.on.group(_integers(self[key]), self.get("group_name"))
        return _READERS.get(key, str)(self[key])

    def keywords(self, *keys):
        return {key: self.value(key) for key in keys if key in self}

    def memories(self, key):
        return [Memory(text) for text in self.get(key, "").split(",") if text]

    def memory(self, key):
        return Memory(self[key]) if key in self else None
