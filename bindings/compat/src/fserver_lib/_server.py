"""The FFN side: requests under integer handlers."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import pushmesh

from ._job import before_stop, node, on_gpu, stream_keywords

if TYPE_CHECKING:
    import torch

Batch: TypeAlias = list[tuple[int, list["torch.Tensor"], list[int]]]

_handlers = itertools.count()
_requests: dict[int, pushmesh.Request] = {}
# Answers from a GPU, which wait for its stream.
_in_flight: deque[pushmesh.Op[None]] = deque()
_lock = threading.Lock()


def get_batch() -> Batch:
    """Waits for a request from each worker, and returns (handler, tensors, keys) by rank."""
    import torch

    batch = []
    for request in node(pushmesh.Server, "get_batch").get_batch():
        handler, keys = next(_handlers), request.keys
        batch.append((handler, [torch.from_dlpack(tensor) for tensor in request.tensors], keys))
        # StepMesh acknowledges several pushes by itself if nothing is pulled.
        if len(keys) > 1 and not request.pulls:
            request.respond()
        else:
            _requests[handler] = request
    return batch


def respond(tensors: Sequence["torch.Tensor"], handler: int, need_event: bool = False) -> None:
    """Answers with one tensor for each pull. `need_event` follows the current CUDA stream."""
    _answer([(handler, list(tensors))], need_event)


def respond_vec(
    ret_buffer: "torch.Tensor", tensors_vec: Sequence["torch.Tensor"], handler_vec: Sequence[int]
) -> None:
    """Answers handler i with the next `tensors_vec[i].size(0)` rows of `ret_buffer`."""
    if len(tensors_vec) != len(handler_vec):
        raise pushmesh.InvalidArgument(
            f"respond_vec() has {len(tensors_vec)} tensors for {len(handler_vec)} handlers"
        )
    counts = [tensor.size(0) for tensor in tensors_vec]
    if sum(counts) > ret_buffer.size(0):
        raise pushmesh.InvalidArgument(
            f"respond_vec() needs {' + '.join(map(str, counts))} rows, one handler's after "
            f"another's, but ret_buffer has {ret_buffer.size(0)}"
        )
    rows = ([piece] for piece in ret_buffer[: sum(counts)].split(counts))
    _answer(list(zip(handler_vec, rows, strict=True)), need_event=True)


def _answer(answers: list[tuple[int, list["torch.Tensor"]]], need_event: bool) -> None:
    """Returns when the tensors may be overwritten, since programs reuse their buffers at once."""
    node(pushmesh.Server, "respond")
    in_place: deque[pushmesh.Op[None]] = deque()
    for handler, tensors in answers:
        request = _requests.get(handler)
        if request is None:
            if tensors:
                raise pushmesh.InvalidArgument(f"handler {handler!r} is not waiting for an answer")
            continue
        # A copy on the stream spares the host from waiting for the work that is queued there.
        copied = need_event and on_gpu(tensors)
        sent = [tensor.detach().clone() for tensor in tensors] if copied else tensors
        op = request.respond_async(sent, **stream_keywords(sent, need_event))
        del _requests[handler]
        (_in_flight if copied else in_place).append(op)
    for op in in_place:
        op.wait()
    with _lock:
        while _in_flight and _in_flight[0].done():
            _in_flight.popleft().wait()


def register_recv_buffer(
    tensor: "torch.Tensor", worker_ranks: Sequence[int], push_keys: Sequence[int]
) -> None:
    """Cuts `tensor` into equal slices: slice i receives `push_keys[i]` from `worker_ranks[i]`."""
    node(pushmesh.Server, "register_recv_buffer").register_buffer(tensor, worker_ranks, push_keys)


def _drain() -> None:
    _requests.clear()
    with _lock:
        while _in_flight:
            with contextlib.suppress(pushmesh.PeerLost):
                _in_flight.popleft().wait()


before_stop.append(_drain)
