"""The latest collectives, for torch's flight recorder, which Python cannot write to."""

import itertools
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import current_thread
from time import time_ns
from types import FrameType
from typing import Any

import torch

from ._work import Tensors, Work

#: A frame's function, file and line.
Place = tuple[str, str, int | None]

#: torch's own groups count from 0.
_group_ids = itertools.count(1 << 20)


def _capacity() -> int:
    """As torch reads it, which also ignores what is no number."""
    text = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return int(text) if text and text.strip().isdecimal() else 2000


@dataclass(eq=False)
class Label:
    """What a dump says of a group."""

    ranks: list[int]
    name: str = ""
    description: str = ""
    collectives: int = 0
    id: int = field(default_factory=_group_ids.__next__)


_entries: deque["Entry"] = deque(maxlen=_capacity())


class Entry:
    """A collective, which is recorded as this is made. It holds no tensor.

    Taking a stack would add a quarter to a small call. So only a blocking call that fails, or that
    is under way during a dump, has all of its own, and an asynchronous one has the program's line.
    """

    __slots__ = ("call", "completed_ns", "retired", "stack", "work")

    def __init__(
        self, label: Label, name: str, inputs: Tensors, outputs: Tensors, timeout: float | None
    ) -> None:
        label.collectives = sequence = label.collectives + 1
        given = [(each.shape, each.dtype) for each in inputs]
        taken = given if outputs is inputs else [(each.shape, each.dtype) for each in outputs]
        self.call = label, sequence, name, given, taken, timeout, time_ns(), current_thread()
        self.work: Callable[[], Work | None] | None = None
        self.stack: list[Place] | None = None
        self.retired = False
        self.completed_ns: int | None = None
        _entries.append(self)

    def retire(self, succeeded: bool) -> None:
        self.retired = True
        if succeeded:
            self.completed_ns = time_ns()
        elif self.stack is None:
            self.stack = _stack(sys._getframe(1))

    def keep_caller(self) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            frame = frame.f_back
        self.stack = [(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)]


_LIBRARIES = ("pushmesh.", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")


def _stack(innermost: FrameType) -> list[Place]:
    frames = traceback.walk_stack(innermost)
    return [(frame.f_code.co_name, frame.f_code.co_filename, line) for frame, line in frames]


def add_to(dump: dict[str, Any], *, collectives: bool, stacks: bool, only_active: bool) -> None:
    """Adds these entries and their groups to one of torch's dumps."""
    entries = list(_entries)
    for entry in entries:
        work = entry.work() if entry.work else None
        if work and work.ops:
            work.poll()
        elif entry.work and not work:  # It ended, or its arguments were refused.
            entry.retired = True
        label, sequence = entry.call[:2]
        config = {"name": label.name, "desc": label.description, "ranks": str(label.ranks)}
        dump["pg_config"][label.name] = config
        status = dump["pg_status"].setdefault(str(label.id), {"last_completed_collective": -1})
        status["last_enqueued_collective"] = status["last_started_collective"] = sequence
        if entry.completed_ns:
            status["last_completed_collective"] = sequence
    if collectives and entries:
        listed = dump.setdefault("entries", [])
        first = max((each["record_id"] + 1 for each in listed), default=0)
        shown = [entry for entry in entries if not (only_active and entry.completed_ns)]
        listed += (_describe(entry, first + i, stacks) for i, entry in enumerate(shown))
        listed.sort(key=lambda each: each["time_created_ns"])


def _describe(entry: Entry, record_id: int, stacks: bool) -> dict[str, Any]:
    label, sequence, name, inputs, outputs, timeout, created_ns, thread = entry.call
    described = {
        "record_id": record_id,
        "pg_id": label.id,
        "process_group": (label.name, label.description),
        "thread_name": thread.name,
        "thread_id": str(thread.ident),
        "collective_seq_id": sequence,
        "p2p_seq_id": 0,
        "op_id": sequence,
        "profiling_name": f"pushmesh:{name}",
        "time_created_ns": created_ns,
        "state": "completed" if entry.completed_ns else "started",
        "time_discovered_started_ns": created_ns,
        "time_discovered_completed_ns": entry.completed_ns,
        "retired": entry.retired,
        "timeout_ms": round(1000 * (timeout or 0)),
        "is_p2p": False,
    }
    for side, tensors in (("input", inputs), ("output", outputs)):
        described[f"{side}_sizes"] = [list(shape) for shape, _ in tensors]
        described[f"{side}_dtypes"] = [_scalar_type(dtype) for _, dtype in tensors]
    if stacks:
        blocked = None if entry.retired else sys._current_frames().get(thread.ident or 0)
        stack = entry.stack or (_stack(blocked) if blocked else [])
        described["frames"] = [{"name": n, "filename": f, "line": line} for n, f, line in stack]
    return described


def _scalar_type(dtype: torch.dtype) -> str:
    """The name that C++ has for it: "Float" for float32."""
    name: str = torch.empty(0, dtype=dtype, device="cpu").type()
    return name.removeprefix("torch.").removesuffix("Tensor")
