"""Weights that tell their version, and readers and trainers that a test steers from outside."""

import contextlib
import ctypes
import os
import signal
import threading
import traceback
from multiprocessing.reduction import ForkingPickler

import torch

from pushmesh.torch import WeightPublisher, WeightSlice, WeightSubscriber
from pushmesh.torch._weights.relay import Relay
from torch_jobs import DEADLINE, fork

LOOPBACK = {"interface": "lo"}
SHAPES = {"embedding": (1000, 256), "norm": (256,), "up": (1024, 256), "down": (256, 1024)}
NBYTES = sum(4 * torch.Size(shape).numel() for shape in SHAPES.values())


def weights(version):
    generator = torch.Generator().manual_seed(version)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def blank():
    return {name: torch.zeros(shape) for name, shape in SHAPES.items()}


def sliced(state, dim, index, count):
    """As tensor parallelism would hold them."""
    return {
        name: WeightSlice.shard(whole.chunk(count, dim)[index].clone(), dim, index, count)
        for name, whole in state.items()
    }


def assert_equal(actual, expected):
    def tensors(state):
        return {name: getattr(value, "tensor", value) for name, value in state.items()}

    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)


def await_withdrawals():
    """`publish` waits only briefly for the threads that make old versions unreadable."""
    for thread in threading.enumerate():
        if thread.name.endswith("(_withdraw)"):
            thread.join()


class Remote:
    """An object in a process of its own. `start` calls a method, and `result` waits for it."""

    def __init__(self, make, *arguments, **keywords):
        self._pipe, other = fork.Pipe()
        self._process = fork.Process(target=_serve, args=(other, make, arguments, keywords))
        self._process.start()
        other.close()
        self.pid = self._process.pid

    def start(self, method, *arguments, **keywords):
        self._pipe.send((method, arguments, keywords))
        return self

    def result(self):
        assert self._pipe.poll(DEADLINE), "the process hangs"
        outcome = self._pipe.recv()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def __call__(self, method, *arguments, **keywords):
        return self.start(method, *arguments, **keywords).result()

    def resume(self):
        self._pipe.send(None)
        return self

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, make, arguments, keywords):
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
    torch.set_num_threads(1)
    served = make(pipe, *arguments, **keywords)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments, keywords = pipe.recv()
            try:
                pipe.send(getattr(served, method)(*arguments, **keywords))
            except Exception as error:
                traceback.print_exc()
                pipe.send(error)


class Trainer:
    def __init__(self, _pipe, **keywords):
        self._publisher = WeightPublisher(**LOOPBACK, **keywords)
        self._state = blank()

    def address(self):
        return self._publisher.address

    def publish(self, count=1):
        for _ in range(count):
            for name, values in weights((self._publisher.version or 0) + 1).items():
                self._state[name].copy_(values)
            version = self._publisher.publish(self._state)
            for tensor in self._state.values():
                tensor.fill_(torch.nan)
        return version

    def await_withdrawals(self):
        await_withdrawals()


class Reader:
    def __init__(self, pipe, address, shard=None, **keywords):
        self._pipe = pipe
        self._subscriber = WeightSubscriber(address, **LOOPBACK, **keywords)
        self._own = (lambda state: sliced(state, *shard)) if shard else (lambda state: state)
        self._state = self._own(blank())

    def pause_after(self, pieces):
        """The next fetch yields the result "paused" after that many, and waits for `resume`."""
        add = Relay.add

        def counted(*arguments):
            nonlocal pieces
            add(*arguments)
            pieces -= 1
            if not pieces:
                Relay.add = add
                self._pipe.send("paused")
                self._pipe.recv()

        Relay.add = counted

    def fetch(self, **keywords):
        """Checks the version, and returns it with its bytes from the trainer and from readers."""
        version = self._subscriber.fetch(self._state, **keywords)
        assert self.held() == version
        return version, *self._subscriber.received

    def held(self):
        if self._subscriber.version is not None:
            assert_equal(self._state, self._own(weights(self._subscriber.version)))
        return self._subscriber.version

    def wait(self, *arguments, **keywords):
        return self._subscriber.wait(*arguments, **keywords)

    def close_on(self, number):
        signal.signal(number, lambda *_: self._subscriber.close())

    def move_last_storage(self, how):
        """Each way frees the memory, and keeps the values."""
        tensor = self._state["down"]
        if how == "share":
            tensor.share_memory_()
        elif how == "send":
            ForkingPickler.dumps(tensor)  # As a queue does.
        else:
            tensor.untyped_storage().resize_(2 * tensor.nbytes)

    def change_one_element(self):
        self._state["up"].data[700, 200] *= -1
