"""The worker, and its side of an exchange."""

import operator
from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

from . import _native
from ._config import make_config
from ._distribution import Distribution
from ._errors import InvalidArgument
from ._group import Membership
from ._messages import Messages
from ._native import OP_ALLOW_SHORT, OP_WILL_WAIT, Reply, clock_ns
from ._op import CompletionQueue, Op, submit
from ._pool import ServerPool
from ._prepared import preparing
from ._reductions import Reductions
from ._store import Store
from ._types import Meta, Option, StreamLike, Tensors

Requests: TypeAlias = Mapping[int, tuple[Tensors, Tensors] | tuple[Tensors, Tensors, Meta]]
_Exchanges: TypeAlias = tuple[tuple[int, Tensors, Tensors, Meta], ...]

#: The types of `Tensors` that are false if they hold none. A tensor's own truth is not that.
_COLLECTIONS = frozenset({list, tuple, dict, type(None)})


def _exchanges(requests: Requests, meta: Meta) -> _Exchanges:
    if not isinstance(requests, Mapping):
        raise InvalidArgument(
            f"requests must be a dict of server -> (push, pull), not {type(requests).__name__}"
        )
    exchanges = []
    for server, request in requests.items():
        if not isinstance(request, tuple | list) or len(request) not in (2, 3):
            raise InvalidArgument(
                f"requests[{server!r}] must be (push, pull) or (push, pull, meta), "
                f"not {request!r:.80}"
            )
        exchanges.append((server, request[0], request[1], (*request, meta)[2]))
    return tuple(exchanges)


def _only_sends(push: Tensors, pull: Tensors, meta: Meta) -> bool:
    if type(pull) not in _COLLECTIONS or pull:
        return False
    return type(push) not in _COLLECTIONS or bool(push) or type(meta) is not bytes or bool(meta)


def _replies(servers: list[int], op: "_native.Handle") -> dict[int, Reply]:
    return {operator.index(server): _native.make_reply(op, i) for i, server in enumerate(servers)}


class Worker(Reductions, Distribution, Messages, Membership, ServerPool, Store):
    """Joins a job as a worker, and returns when the job has assembled.

    An option that is not given comes from `PUSHMESH_<NAME>` in the environment, else from a
    launcher's variables. With no scheduler named anywhere, the worker is a job of one.
    """

    def __init__(self, **options: Option) -> None:
        handle = _native.worker_start(make_config(options))
        super().__init__(handle, _native.worker_close, "workers")

    def set_tracing(self, enabled: bool) -> None:
        """Switches `Reply.trace` on or off for later requests."""
        _native.node_set_tracing(self._handle, bool(enabled))

    def push_pull(
        self,
        push: Tensors = None,
        pull: Tensors = None,
        server: int = 0,
        meta: Meta = b"",
        *,
        tag: int = 0,
        priority: int = 0,
        allow_short: bool = False,
        timeout: float | None = None,
        stream: StreamLike = None,
        name: str | None = None,
    ) -> Reply:
        """Sends `push` to a server, and fills `pull` with its answer.

        Args:
            push: A list of tensors, a dict of 64-bit key -> tensor, one tensor, or None.
            pull: The same, and writable. The answer must have their dtypes and sizes.
            server: The server's rank.
            meta: Bytes for the server's application.
            tag: A number by which the server can select requests.
            priority: Higher overtakes lower.
            allow_short: The answer may have fewer rows than `pull`; see `Reply.shapes`.
            timeout: Seconds until the operation is cancelled; by default the `timeout` option.
            stream: The CUDA stream whose queued work comes first: by default that of the GPU
                tensors, which for torch is the current one. False if they are ready.
            name: Names the operation in errors.
        """
        flags = OP_WILL_WAIT | OP_ALLOW_SHORT if allow_short else OP_WILL_WAIT
        return _native.first_reply(
            _native.push_pull(
                clock_ns(),
                self._handle,
                ((server, push, pull, meta),),
                (flags, priority, timeout, tag, name, None, stream),
            )
        )

    def push_pull_async(
        self,
        push: Tensors = None,
        pull: Tensors = None,
        server: int = 0,
        meta: Meta = b"",
        *,
        tag: int = 0,
        priority: int = 0,
        allow_short: bool = False,
        timeout: float | None = None,
        stream: StreamLike = None,
        name: str | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[Reply]:
        """Like `push_pull`, but returns at once. `queue` is told when the operation ends."""
        start = partial(_native.push_pull, clock_ns(), self._handle, ((server, push, pull, meta),))
        options = (OP_ALLOW_SHORT if allow_short else 0, priority, timeout, tag, name, None, stream)
        delivers = not (type(pull) is list and pull) and _only_sends(push, pull, meta)
        return submit(self, start, options, _native.first_reply, queue, delivers)

    def push_pull_many(
        self,
        requests: Requests,
        meta: Meta = b"",
        *,
        tag: int = 0,
        priority: int = 0,
        allow_short: bool = False,
        timeout: float | None = None,
        stream: StreamLike = None,
        name: str | None = None,
    ) -> dict[int, Reply]:
        """Does a `push_pull` with several servers as one operation, and returns each one's reply.

        `requests` maps a server's rank to (push, pull), or to (push, pull, its own meta).
        """
        called = clock_ns()
        exchanges = _exchanges(requests, meta)
        flags = OP_WILL_WAIT | OP_ALLOW_SHORT if allow_short else OP_WILL_WAIT
        op = _native.push_pull(
            called, self._handle, exchanges, (flags, priority, timeout, tag, name, None, stream)
        )
        return _replies([exchange[0] for exchange in exchanges], op)

    def push_pull_many_async(
        self,
        requests: Requests,
        meta: Meta = b"",
        *,
        tag: int = 0,
        priority: int = 0,
        allow_short: bool = False,
        timeout: float | None = None,
        stream: StreamLike = None,
        name: str | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[dict[int, Reply]]:
        """Like `push_pull_many`, but returns at once."""
        called = clock_ns()
        exchanges = _exchanges(requests, meta)
        start = partial(_native.push_pull, called, self._handle, exchanges)
        options = (OP_ALLOW_SHORT if allow_short else 0, priority, timeout, tag, name, None, stream)
        replies = partial(_replies, [exchange[0] for exchange in exchanges])
        delivers = any(_only_sends(*exchange[1:]) for exchange in exchanges)
        return submit(self, start, options, replies, queue, delivers)

    prepare_push_pull = preparing(push_pull)
    prepare_push_pull_many = preparing(push_pull_many)
