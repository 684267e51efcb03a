"""A worker's request, as a server sees it."""

import contextlib
import traceback
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Self

from . import _native
from ._errors import Error, InvalidArgument
from ._native import OP_WILL_WAIT
from ._op import CompletionQueue, Op, no_result, submit
from ._types import Meta, StreamLike, Tensors


def _describe(exception: BaseException) -> str:
    return "".join(traceback.format_exception_only(exception)).strip()


def _printable(message: str) -> str:
    return message.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def abandon(handle: "_native.Handle", cause: BaseException | None) -> None:
    """Tells the worker that its request will get no answer, unless it has had one."""
    message = None if cause is None else _printable(_describe(cause))
    with contextlib.suppress(Error):
        _native.request_fail(handle, message)


class Pull(NamedTuple):
    """A tensor that the worker expects in the answer."""

    key: int
    shape: tuple[int, ...]
    dtype: str


class Request(_native.HeldRequest):
    """A worker's request. Answer it once, with `respond` or `fail`, from any thread.

    The worker gets RemoteError at once if the request has no answer when:

    - its last reference is dropped, even if its tensors are kept;
    - a `with request:` block ends;
    - an exception leaves `with Server()`, or leaves the `for` loop while this is its request;
    - `for request in server` moves on, and only the loop variable refers to it. `enumerate` and
      `zip` hold a reference until the next request arrives, so use `with request:` inside them.

    The worker's error includes the text of the server's exception. If that exception was PeerLost,
    the worker gets a PeerLost that names the same node.
    """

    __slots__ = ("__weakref__",)

    @property
    def tensors(self) -> list[_native.Tensor]:
        """The pushed tensors: contiguous, writable, and valid for as long as they are referenced.

        One in a registered buffer is overwritten by a push that comes after the answer.
        """
        if self._tensors is None:
            # They hold the memory but not this object, whose end must still reach the worker.
            self._tensors = _native.request_tensors(self._handle, (self._handle, self._slots))
        return self._tensors

    @property
    def keys(self) -> list[int]:
        """The key of each tensor; 0, 1, 2 and so on if the worker gave a list."""
        return _native.request_keys(self._handle)

    @property
    def pulls(self) -> list[Pull]:
        """What the answer must hold."""
        return [Pull(*pull) for pull in _native.request_pulls(self._handle)]

    def respond(
        self,
        tensors: Tensors = None,
        meta: Meta = b"",
        *,
        timeout: float | None = None,
        stream: StreamLike = None,
    ) -> None:
        """Answers with one tensor for each pull, and returns when they may be reused.

        `tensors` is a list in the order of `pulls`, or a dict by their keys. A wrong dtype or size
        raises Mismatch, here and at the worker. If these or the pushed tensors are on a GPU, the
        answer follows `stream`, as in `push_pull`.
        """
        if type(tensors) is not list:
            tensors = self._in_pull_order(tensors)
        _native.respond(
            self._handle, tensors, meta, (OP_WILL_WAIT, 0, timeout, 0, None, None, stream)
        )
        self._server._unanswered.discard(self._handle)

    def respond_async(
        self,
        tensors: Tensors = None,
        meta: Meta = b"",
        *,
        timeout: float | None = None,
        stream: StreamLike = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `respond`, but returns at once."""
        start = partial(_native.respond, self._handle, self._in_pull_order(tensors), meta)
        options = (0, 0, timeout, 0, None, None, stream)
        op = submit(self._server, start, options, no_result, queue, delivers=True)
        self._server._unanswered.discard(self._handle)
        return op

    def fail(self, message: str | BaseException) -> None:
        """Answers with RemoteError and this message. It does not block."""
        if isinstance(message, BaseException):
            message = _describe(message)
        _native.request_fail(self._handle, _printable(str(message)))
        self._server._unanswered.discard(self._handle)

    def _in_pull_order(self, tensors: Tensors) -> Tensors:
        if not isinstance(tensors, Mapping):
            return tensors
        keys = [pull.key for pull in self.pulls]
        if set(keys) != set(tensors):
            raise InvalidArgument(f"the worker pulls the keys {keys}, not {list(tensors)}")
        return [tensors[key] for key in keys]

    def _abandon(self, cause: BaseException | None = None) -> None:
        if self._handle in self._server._unanswered:
            self._server._unanswered.discard(self._handle)
            abandon(self._handle, cause)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, trace: object) -> None:
        self._abandon(exception)

    def __repr__(self) -> str:
        try:
            return f"<pushmesh.Request from worker {self.worker}, tag {self.tag}, keys {self.keys}>"
        except InvalidArgument:
            return "<pushmesh.Request, spent>"
