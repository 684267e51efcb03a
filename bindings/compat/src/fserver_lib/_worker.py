"""The attention side: exchanges under integer handlers, and their traces."""

import contextlib
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import pushmesh

from ._job import before_stop, node, stream_keywords

# How many finished exchanges keep their traces.
_HISTORY = 4096
_WAIT_MS = 10_000


@dataclass(slots=True)
class _Exchange:
    handlers: range
    op: pushmesh.Op[dict[int, pushmesh.Reply]] | None  # Dropped at the end, with its tensors.
    timestamps: tuple[int, ...] = (0,) * 8


_lock = threading.Lock()
_exchanges: dict[int, _Exchange] = {}
_oldest_first: deque[_Exchange] = deque()
_next_handler = 0


def push_pull(
    push_tensors: Sequence[object],
    push_keys: Sequence[int],
    pull_tensors: Sequence[object],
    pull_keys: Sequence[int],
    need_event: bool = True,
) -> int:
    """Pushes to every server, and has server s fill the s-th equal share of `pull_tensors`.

    Answers go by position, so `pull_keys` do not matter.
    """
    worker = node(pushmesh.Worker, "push_pull")
    servers = worker.num_servers
    pushes = dict(zip(push_keys, push_tensors, strict=False))
    if not len(pushes) == len(push_keys) == len(push_tensors):
        raise pushmesh.InvalidArgument(
            f"each of the {len(push_tensors)} pushes needs a key of its own, not {list(push_keys)}"
        )
    if servers == 0 or len(pull_tensors) % servers:
        raise pushmesh.InvalidArgument(
            f"{len(pull_tensors)} pulls cannot be shared among DMLC_NUM_SERVER={servers} servers"
        )
    each = len(pull_tensors) // servers
    op = worker.push_pull_many_async(
        {s: (pushes, list(pull_tensors[s * each : (s + 1) * each])) for s in range(servers)},
        allow_short=True,
        **stream_keywords((*push_tensors, *pull_tensors), need_event),
    )
    return _file(op, max(len(pushes) + each, 1))


def _file(op: pushmesh.Op[dict[int, pushmesh.Reply]], count: int) -> int:
    global _next_handler
    with _lock:
        exchange = _Exchange(range(_next_handler, _next_handler + count), op)
        _next_handler += count
        _exchanges.update(dict.fromkeys(exchange.handlers, exchange))
        _oldest_first.append(exchange)
        while len(_oldest_first) > _HISTORY and _has_ended(_oldest_first[0]):
            for handler in _oldest_first.popleft().handlers:
                del _exchanges[handler]
    return exchange.handlers[0]


def _has_ended(exchange: _Exchange) -> bool:
    op = exchange.op
    return op is None or op.done()


def _find(handler: int) -> _Exchange:
    try:
        return _exchanges[handler]
    except KeyError:
        raise pushmesh.InvalidArgument(
            f"handler {handler!r} is not of one of the last {_HISTORY} calls of push_pull()"
        ) from None


def finish(handler: int, seconds: float | None) -> None:
    exchange = _find(handler)
    if op := exchange.op:
        traces = (reply.trace for reply in op.wait(seconds).values())
        exchange.timestamps = max((t.timestamps for t in traces if t), key=lambda t: t[-1])
        exchange.op = None


def wait(handler: int, timeout_ms: int = _WAIT_MS) -> None:
    """Waits for all servers' answers. After a time-out, which is a RuntimeError, wait again."""
    finish(handler, timeout_ms / 1000)


def get_all_handlers(handler: int) -> list[int]:
    """One handler for each push, and then one for each of a server's pulls."""
    return list(_find(handler).handlers)


def fetch_trace(handler: int) -> list[int]:
    """The eight timestamps of the exchange with the last server to answer; zeros until then.

    An exchange travels as one message, so all its handlers have the same trace.
    """
    exchange = _find(handler)
    if _has_ended(exchange):
        finish(handler, None)
    return list(exchange.timestamps)


def _drain() -> None:
    """Gives exchanges that nobody waited for the time of one `wait`."""
    with _lock:
        ops = [exchange.op for exchange in _oldest_first if exchange.op]
        _oldest_first.clear()
        _exchanges.clear()
    for op in ops:
        with contextlib.suppress(pushmesh.Error):
            op.wait(_WAIT_MS / 1000)
        if not op.done():
            break


before_stop.append(_drain)
