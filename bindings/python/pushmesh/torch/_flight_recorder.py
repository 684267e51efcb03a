"""The latest collectives, for torch's flight recorder, which Python cannot write to."""

import atexit
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C._profiler import gather_traceback, symbolize_tracebacks

from ._work import Tensors, Work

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
    id: int = field(default_factory=_group_ids.__next__)


class Entry:
    """It holds no tensor, and is cheap to make."""

    __slots__ = ("call", "completed_ns", "retired", "stack", "work")

    def __init__(self, call: tuple[Any, ...], work: Work) -> None:
        self.call = call
        self.stack = gather_traceback(True, False, False)
        self.work = weakref.ref(work)
        self.retired = False
        self.completed_ns: int | None = None

    def retire(self, succeeded: bool) -> None:
        self.retired = True
        self.completed_ns = time.time_ns() if succeeded else None


_entries: deque[Entry] = deque(maxlen=_capacity())


def record(
    label: Label, sequence: int, name: str, inputs: Tensors, work: Work, timeout: float | None
) -> None:
    if _entries.maxlen:
        given = [(each.shape, each.dtype) for each in inputs]
        tensors = work.tensors
        taken = given if tensors is inputs else [(each.shape, each.dtype) for each in tensors]
        thread = threading.current_thread()
        entry = Entry((label, sequence, name, given, taken, timeout, time.time_ns(), thread), work)
        _entries.append(entry)
        work.on_end.append(entry.retire)


def add_to(dump: dict[str, Any], *, collectives: bool, stacks: bool, only_active: bool) -> None:
    """Adds these entries and their groups to one of torch's dumps."""
    entries = list(_entries)
    if stacks:
        _symbolize(entries)
    for entry in entries:
        if (work := entry.work()) is not None and work.ops:
            work.poll()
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


def _symbolize(entries: Iterable[Entry]) -> None:
    raw = [entry for entry in entries if not isinstance(entry.stack, list)]
    for entry, frames in zip(raw, symbolize_tracebacks([each.stack for each in raw]), strict=True):
        entry.stack = frames


# A raw stack holds code, which torch.compile complains of if it outlives the compiler's modules.
atexit.register(lambda: _symbolize(list(_entries)))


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
        described["frames"] = entry.stack
    return described


def _scalar_type(dtype: torch.dtype) -> str:
    """The name that C++ has for it: "Float" for float32."""
    name: str = torch.empty(0, dtype=dtype, device="cpu").type()
    return name.removeprefix("torch.").removesuffix("Tensor")
