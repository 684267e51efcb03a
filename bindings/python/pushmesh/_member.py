"""What the workers and servers of a job have in common."""

from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias

from . import _native
from ._choices import choose
from ._node import Node
from ._op import CompletionQueue, Op, no_result, submit

Scope: TypeAlias = Literal["workers", "servers", "all"]

_ROLES = {"worker": _native.ROLE_WORKER, "server": _native.ROLE_SERVER}
_SCOPES = {
    "workers": _native.SCOPE_WORKERS,
    "servers": _native.SCOPE_SERVERS,
    "all": _native.SCOPE_ALL,
}


class Member(Node):
    """A node that has a rank in a job."""

    def __init__(
        self, handle: "_native.Handle", close: Callable[["_native.Handle"], None], own_scope: Scope
    ) -> None:
        try:
            _native.node_wait_ready(handle, None)
        except BaseException:
            close(handle)
            raise
        super().__init__(handle, close)
        self._own_scope = own_scope

    @property
    def role(self) -> str:
        """Either "worker" or "server"."""
        return _native.role_name(_native.node_role(self._handle))

    @property
    def rank(self) -> int:
        """This node's rank among those of its role."""
        return _native.node_rank(self._handle)

    @property
    def num_workers(self) -> int:
        return _native.node_num_workers(self._handle)

    @property
    def num_servers(self) -> int:
        """How many servers' ranks there are, vacant ones included."""
        return _native.node_num_servers(self._handle)

    def transport(self, role: Literal["worker", "server"], rank: int) -> str | None:
        """The transport to a peer, such as "shm" or "tcp"; None if it is gone or not yet linked."""
        return _native.node_transport(self._handle, choose("role", role, _ROLES), rank)

    def barrier(
        self, scope: Scope | None = None, *, timeout: float | None = None, name: str | None = None
    ) -> None:
        """Waits until every node of `scope`, by default this node's role, has entered a barrier.

        The scopes are "workers", "servers" and "all".
        """
        options = (_native.OP_WILL_WAIT, 0, timeout, 0, name, None, None)
        _native.node_barrier(self._handle, self._scope_code(scope), options)

    def barrier_async(
        self,
        scope: Scope | None = None,
        *,
        timeout: float | None = None,
        name: str | None = None,
        queue: CompletionQueue | None = None,
    ) -> Op[None]:
        """Like `barrier`, but returns at once."""
        start = partial(_native.node_barrier, self._handle, self._scope_code(scope))
        return submit(self, start, (0, 0, timeout, 0, name, None, None), no_result, queue)

    def _scope_code(self, scope: Scope | None) -> int:
        return choose("scope", self._own_scope if scope is None else scope, _SCOPES)

    def __repr__(self) -> str:
        return (
            f"<pushmesh.{type(self).__name__} {self.rank} "
            f"(workers={self.num_workers}, servers={self.num_servers})>"
        )
