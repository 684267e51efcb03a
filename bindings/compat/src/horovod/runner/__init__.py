"""Runs a function on every rank of a new job."""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import call
from typing import Any

import cloudpickle


def run(
    func: Callable[..., Any],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    executable: str | None = None,
    **flags: object,
) -> list[Any]:
    """Returns each rank's result of `func(*args, **kwargs)`, in order.

    `flags` are horovodrun's, such as `hosts` or `start_timeout`. The function and the results pass
    through a temporary folder: in the working directory if there are hosts, which must share it.
    An elastic job returns the results of its first `min_num_proc` ranks, as in Horovod.
    """
    words = [f"--num-proc={np or num_proc}"]
    for name, value in flags.items():
        flag = "--" + name.removeprefix("use_").replace("_", "-")
        if name == "cooldown_range" and isinstance(value, list | tuple):
            words += ["--blacklist-cooldown-range", *map(str, value)]
        elif value is not None and value is not False:
            text = ",".join(value) if isinstance(value, list | tuple) else value
            words.append(flag if value is True else f"{flag}={text}")
    shared = "." if flags.get("hosts") or flags.get("hostfile") else None
    with tempfile.TemporaryDirectory(prefix="horovod-run-", dir=shared) as name:
        folder = Path(name).resolve()
        job = cloudpickle.dumps((func, args, kwargs or {}))
        (folder / "call").write_bytes(cloudpickle.dumps((sys.path, job)))
        command = [executable or sys.executable, "-m", "horovod.runner.task", str(folder)]
        status = call([sys.executable, "-m", "horovod.runner.launch", *words, *command])
        if status != 0:
            raise RuntimeError(f"horovod.run failed with status {status}; its ranks have said why")
        least = flags.get("min_np") or flags.get("min_num_proc") or np or num_proc
        results = (folder / f"result-{rank}" for rank in range(int(str(least))))
        return [cloudpickle.loads(result.read_bytes()) for result in results]
