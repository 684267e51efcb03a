"""Endpoints, whose memory is read and written by processes that share no job."""

import math
import numbers
import time
from typing import Any, Literal, NamedTuple, TypeAlias

from . import _native
from ._adapt import derives
from ._choices import choose
from ._config import make_config
from ._devices import read_device, read_gpu
from ._errors import InvalidArgument
from ._node import Node
from ._peer import Peer
from ._registration import Registration
from ._streams import ON_CURRENT_STREAM
from ._types import Device, Option, TensorLike

Access: TypeAlias = Literal["local", "read", "write"]

_ACCESS = {
    "local": 0,
    "read": _native.ACCESS_REMOTE_READ,
    "write": _native.ACCESS_REMOTE_READ | _native.ACCESS_REMOTE_WRITE,
}


class Notification(NamedTuple):
    """A message from a peer."""

    sender: str  #: The name of its endpoint.
    data: bytes


def _read_address(address: object) -> str:
    """Takes an address as files and buffers keep it. It holds a secret, so no error quotes it."""
    if isinstance(address, bytes | bytearray | memoryview):
        address = bytes(address).decode(errors="replace")
    if not isinstance(address, str):
        raise InvalidArgument(
            f"address must be an endpoint's address as a str or bytes, not {type(address).__name__}"
        )
    return address.encode(errors="replace").decode().replace("\0", " ")  # The library trims it.


def _close(handle: "_native.Handle") -> None:
    _native.endpoint_close(handle)
    for tensors in _native.kept_alive(handle):
        tensors.clear()


class Endpoint(Node):
    """Lets peers read and write registered memory, and does so to theirs. It needs no job.

    Peers see `name` in errors and notifications. `options` are those of a Worker. An error that
    concerns a peer has the `role` "endpoint".
    """

    def __init__(self, name: str = "", **options: Option) -> None:
        handle = _native.endpoint_open(make_config(options), name)
        super().__init__(handle, _close)
        self._name = name or ""
        # Both are by key. The second has what knows the stream of GPU memory, and its device.
        self._loans: dict[int, _native.Tensor] = {}
        self._on_gpu: dict[int, tuple[Any, int]] = {}
        _native.kept_alive(handle).extend((self._loans, self._on_gpu))

    @property
    def name(self) -> str:
        return self._name

    @property
    def address(self) -> str:
        """What peers connect with. It is a secret: whoever has it can use the registered memory."""
        return _native.endpoint_address(self._handle)

    def register(self, tensor: TensorLike, access: Access = "read") -> Registration:
        """Registers a contiguous tensor, and keeps it alive until `unregister` or `close`.

        Peers may "read" it, or also "write" it. With "local" only this endpoint's transfers use it.
        """
        if derives(type(tensor), "torch", "Tensor"):
            # The alias keeps this memory if the tensor is given other `data`.
            return self._register(tensor.detach(), access, ON_CURRENT_STREAM)
        return self._register(tensor, access, tensor)

    def register_address(
        self, address: int, nbytes: int, access: Access = "read", device: Device = "cpu"
    ) -> Registration:
        """Like `register`, for memory that the caller keeps alive until `unregister` or `close`."""
        if not isinstance(nbytes, numbers.Integral) or nbytes < 0:
            raise InvalidArgument(f"nbytes must be an integer, 0 or more, not {nbytes!r:.80}")
        memory = _native.view_memory(None, address, read_device(device), (nbytes,), None, "uint8")
        return self._register(memory, access, ON_CURRENT_STREAM)

    def _register(self, tensor: TensorLike, access: Access, producer: object) -> Registration:
        flags = choose("access", access, _ACCESS)
        key, loan = _native.register_tensor(self._handle, tensor, flags, self._loans)
        if loan.device.startswith("cuda"):
            self._on_gpu[key] = producer, read_gpu(loan.device)
        return Registration(self, key, loan.nbytes)

    def connect(
        self, address: str | bytes, *, wait: bool = True, timeout: float | None = None
    ) -> Peer:
        """Connects to the endpoint that has `address`, and raises PeerLost if there is none.

        Without `wait` it returns at once, and the first transfers wait for the connection.
        """
        _native.seconds(timeout)
        peer = Peer(self, _native.endpoint_connect(self._handle, _read_address(address)))
        if wait:
            try:
                peer.wait_ready(timeout)
            except BaseException:
                peer.close()
                raise
        return peer

    def notifications(self, timeout: float | None = 0.0) -> list[Notification]:
        """Takes all that have come, oldest first.

        It waits up to `timeout` for the first, or without limit if that is None.
        """
        if timeout == 0:
            return _native.take_notifications(self._handle, 0, Notification)
        left = _native.seconds(timeout)
        deadline = math.inf if left < 0 else time.monotonic() + left
        while True:
            wait = min(max(deadline - time.monotonic(), 0), _native.SLICE_SECONDS)
            taken = _native.take_notifications(self._handle, wait, Notification)
            if taken or time.monotonic() >= deadline:
                return taken

    def __repr__(self) -> str:
        return f"<pushmesh.Endpoint {self._name!r}>"
