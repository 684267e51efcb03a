"""The server's side."""

import contextlib
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, TypeAlias

from .._errors import Error, Finished, InvalidArgument, PeerLost
from .._op import Op
from .._request import Request
from .._server import Server
from .._types import TensorLike
from ._frameworks import Framework, framework_named
from ._messages import LIST_EXPERTS, RUN_EXPERTS, ExpertId, decode_run, encode_list

Experts: TypeAlias = Mapping[ExpertId, Callable[[TensorLike], TensorLike]]


def serve(
    server: Server, experts: Experts, *, framework: Literal["numpy", "torch"] = "numpy"
) -> None:
    """Answers dispatchers until the server has drained, or the job has ended.

    Args:
        server: It takes all of this server's requests.
        experts: For each (layer, expert), a function from rows to rows of the same shape and dtype.
            What one raises is logged, and fails only that request.
        framework: Whether the functions take NumPy arrays or torch tensors, whatever workers use.
    """
    if not isinstance(server, Server):
        raise InvalidArgument(f"serve needs a Server, not {type(server).__name__}")
    functions, arrays = _checked(experts), framework_named(framework)
    listing = encode_list(functions)
    answers: list[Op[None]] = []  # Waiting for each would let one frozen worker hold up the rest.
    with arrays.inference():
        for request in _requests(server):
            try:
                if request.tag == LIST_EXPERTS:
                    tensors, meta = [], listing
                else:
                    tensors, meta = [_run(request, functions, arrays)], b""
                with contextlib.suppress(PeerLost):
                    answers.append(request.respond_async(tensors, meta))
            except BaseException as error:
                request._abandon(error)
                if not isinstance(error, Exception):
                    raise
                logging.getLogger("pushmesh").exception("%r failed", request)
            for answer in [answer for answer in answers if answer.done()]:
                answers.remove(answer)
                _finish(answer)
    for answer in answers:
        _finish(answer)


def _checked(experts: Experts) -> Experts:
    if not isinstance(experts, Mapping):
        raise InvalidArgument(
            f"experts must be a dict of (layer, expert) -> function, not {type(experts).__name__}"
        )
    checked = {}
    for key, function in experts.items():
        try:
            layer, expert = map(operator.index, key)
        except (TypeError, ValueError):
            layer = expert = -1
        if not (0 <= layer < 2**63 and 0 <= expert < 2**63):
            raise InvalidArgument(f"{key!r:.80} is not (layer, expert), two integers from 0")
        if not callable(function):
            raise InvalidArgument(f"experts[{key}] must be a function, not {function!r:.80}")
        checked[layer, expert] = function
    return checked


def _requests(server: Server) -> Iterator[Request]:
    while True:
        try:
            yield server.receive()
        except Finished:
            return
        except PeerLost as error:
            if error.role != "worker":
                raise


def _run(request: Request, functions: Experts, arrays: Framework) -> TensorLike:
    if request.tag != RUN_EXPERTS:
        raise InvalidArgument("this server answers only a pushmesh.experts.Dispatcher")
    rows = arrays.view(request.tensors[0])
    outputs, start = arrays.empty(rows, request.pulls[0].shape[0]), 0
    for key, indices in decode_run(request.meta):
        if key not in functions:  # The request was meant for an earlier server of this rank.
            raise InvalidArgument("this server lacks expert {1} of layer {0}".format(*key))
        inputs = arrays.take(rows, indices)
        expected = inputs.dtype, inputs.shape
        try:
            output = functions[key](inputs)
            found = getattr(output, "dtype", type(output).__name__), getattr(output, "shape", ())
            if not isinstance(output, type(rows)) or found != expected:
                raise InvalidArgument(
                    f"it must return {expected[0]} of shape {tuple(expected[1])}, like its rows, "
                    f"not {found[0]} of shape {tuple(found[1])}"
                )
        except Exception as error:
            error.add_note("in expert {1} of layer {0}".format(*key))
            raise
        outputs[start : start + len(indices)] = output
        start += len(indices)
    return outputs


def _finish(answer: Op[None]) -> None:
    """An answer fails if its worker has gone or has cancelled, which is no fault of the server."""
    with contextlib.suppress(Error):
        answer.wait()
