"""The Python driver. ../README.md gives its commands."""

import asyncio
import re
import sys
from collections import namedtuple
from functools import partial

import store  # noqa: F401 (it adds its verbs)
from words import VERBS, Command, describe, hexadecimal, listed, objects, sizes, verb

import pushmesh

GATHERING = ("allgather", "gather", "alltoall")

#: An operation, what makes an answer of its result, and the memories that `fill` writes to.
Kept = namedtuple("Kept", "op report sources")


def submit(command, name, arguments, keywords, report, sources=()):
    """Calls a method of the command's object, or keeps its asynchronous or prepared form."""
    if "as" not in command:
        return report(getattr(command.on, name)(*arguments, **keywords))
    form = f"prepare_{name}" if command.value("prepare") else f"{name}_async"
    objects[command["as"]] = Kept(
        getattr(command.on, form)(*arguments, **keywords), report, sources
    )
    return None


@verb
def about(_):
    return {"version": pushmesh.__version__}


def open_(kind, command):
    options = dict(command)
    name = options.pop("as")
    made = objects[name] = kind(**options)
    if kind is pushmesh.Scheduler:
        return {"address": made.address}
    return {"rank": made.rank, "workers": made.num_workers, "servers": made.num_servers}


for kind in (pushmesh.Scheduler, pushmesh.Worker, pushmesh.Server):
    VERBS[kind.__name__.lower()] = partial(open_, kind)


@verb
def scheduler_wait(command):
    command.on.wait(**command.keywords("timeout"))


@verb
def transport(command):
    return {"name": command.on.transport(command["role"], int(command["rank"])) or "none"}


@verb
def tracing(command):
    command.on.set_tracing(command["enabled"] == "1")


@verb
def barrier(command):
    command.on.barrier(**command.keywords("scope", "timeout", "group"))


@verb
def alloc(command):
    dtype, shape, data = command["tensor"].split("/")
    tensor = command.on.alloc(sizes(shape), dtype, **command.keywords("device"))
    if "device" not in command:
        memoryview(tensor).cast("B")[:] = bytes.fromhex(data[1:])
    objects[command["as"]] = tensor


@verb
def read(command):
    return {"bytes": hexadecimal(command.on)}


@verb
def hold_stream(command):
    objects[command["as"]] = pushmesh.cuda.Hold(command.value("stream"))


@verb
def close(command):
    command.on.close()


@verb
def drop(command):
    objects.pop(command["on"], None)


@verb
def server_ranks(command):
    return {"ranks": listed(command.on.server_ranks)}


@verb
def server_incarnation(command):
    return {"incarnation": command.on.server_incarnation(int(command["rank"])) or 0}


@verb
def watch_servers(command):
    keywords = command.keywords("known", "timeout")
    return submit(command, "watch_servers", (), keywords, lambda ranks: {"ranks": listed(ranks)})


@verb
def drain(command):
    command.on.drain()


def keyed(command, key, memories):
    tensors = [memory.tensor for memory in memories]
    keys = command.keywords(key)
    return dict(zip(keys[key], tensors, strict=True)) if keys else tensors


@verb
def push_pull(command):
    pulls = command.memories("pull")

    def report(reply):
        return {
            "pull": listed(pull.contents() for pull in pulls),
            "rows": listed(shape[0] if shape else 1 for shape in reply.shapes),
            "meta": hexadecimal(reply.meta),
            "trace": listed(reply.trace.timestamps if reply.trace else ()),
        }

    pushes = command.memories("push")
    keys = ("server", "meta", "tag", "priority", "allow_short", "name", "timeout", "stream")
    tensors = (keyed(command, "push_keys", pushes), keyed(command, "pull_keys", pulls))
    return submit(command, "push_pull", tensors, command.keywords(*keys), report, pushes)


@verb
def push_pull_many(command):
    pushes = command.memories("push")
    push = [memory.tensor for memory in pushes]
    pulls = {server: command.memories("pull") for server in command.value("servers")}
    requests = {server: (push, [one.tensor for one in own]) for server, own in pulls.items()}

    def report(replies):
        return {
            "pull": listed(pull.contents() for own in pulls.values() for pull in own),
            "meta": listed(hexadecimal(replies[server].meta) for server in pulls),
        }

    keywords = command.keywords("meta", "timeout")
    return submit(command, "push_pull_many", [requests], keywords, report, pushes)


@verb
def receive(command):
    return keep_request(command, command.on.receive(**command.keywords("tag", "timeout")))


@verb
def respond_and_receive(command):
    request = objects[command["request"]]
    if command.value("echo"):
        tensors, meta = request.tensors, request.meta
    else:
        tensors = [memory.tensor for memory in command.memories("tensors")]
        meta = command.value("meta") or b""
    keywords = command.keywords("tag", "timeout")
    return keep_request(command, command.on.respond_and_receive(request, tensors, meta, **keywords))


def keep_request(command, request):
    objects[command["as"]] = request
    return {
        "worker": request.worker,
        "tag": request.tag,
        "priority": request.priority,
        "allow_short": int(request.allow_short),
        "meta": hexadecimal(request.meta),
        "push": listed(f"{describe(push)}/{hexadecimal(push)}" for push in request.tensors),
        "push_keys": listed(request.keys),
        "pull": listed(map(describe, request.pulls)),
        "pull_keys": listed(pull.key for pull in request.pulls),
    }


@verb
def get_batch(command):
    requests = command.on.get_batch(**command.keywords("tag", "min_workers", "timeout"))
    objects.update(zip(command["as"].split(","), requests, strict=False))
    return {"workers": listed(request.worker for request in requests)}


@verb
def respond(command):
    tensors = [memory.tensor for memory in command.memories("tensors")]
    command.on.respond(tensors, **command.keywords("meta"))


@verb
def echo(command):
    command.on.respond(command.on.tensors, command.on.meta)


@verb
def fail(command):
    command.on.fail(command.value("message").decode())


@verb
def register_buffer(command):
    memory = objects[command["as"]] = command.memory("tensor")
    command.on.register_buffer(memory.tensor, command.value("workers"), command.value("keys"))


@verb
def unregister_buffer(command):
    memory = objects[command["buffer"]]
    command.on.unregister_buffer(memory.tensor)
    return {"bytes": memory.contents()}


def collective(name, command):
    source, out = command.memory("in"), command.memory("out")
    keys = ("group", "timeout", "name", "priority", "root", "splits", "op", "prescale", "postscale")
    keywords = command.keywords(*keys, "schedule", "compression", "stream")
    if out:
        keywords["out"] = out.tensor
    if name in GATHERING:
        keywords["return_splits"] = True

    def report(outcome):
        if name not in GATHERING:
            return {"out": (out or source).contents()}
        result, rows = outcome
        if result is None:
            return None
        if out:
            return {"out": out.contents(), "rows": listed(rows)}
        return {"result": f"{describe(result)}/{hexadecimal(result)}", "rows": listed(rows)}

    return submit(command, name, [source and source.tensor], keywords, report, [source])


for name in ("allreduce", "reduce", "reduce_scatter", "broadcast", "scatter", *GATHERING):
    VERBS[name] = partial(collective, name)


@verb
def join(command):
    return {"rank": command.on.join(**command.keywords("group", "timeout"))}


@verb
def regroup(command):
    members = command.on.regroup(**command.keywords("min_workers", "timeout"))
    return {"rank": members.senior, "rows": listed(members.ranks)}


@verb
def send(command):
    keywords = command.keywords("tag", "group", "timeout", "name", "priority")
    source = command.memory("in")
    arguments = (source.tensor, command.value("to"))
    return submit(command, "send", arguments, keywords, lambda _: None, [source])


@verb
def recv(command):
    out = command.memory("out")

    def report(result):
        sender, rows = result if isinstance(result, tuple) else (result, "")
        return {"out": out.contents(), "rank": sender, "rows": rows}

    keywords = command.keywords("tag", "group", "timeout", "name", "allow_short")
    return submit(command, "recv", (out.tensor, command.value("from")), keywords, report)


def fill_and_count_rows(command):
    for memory, contents in zip(command.on.sources, command.memories("fill"), strict=False):
        memory.copy_from(contents)
    rows = (command.value("rows") or []) + (command.value("splits") or [])
    return rows[0] if len(rows) == 1 else rows or None


@verb
def start(command):
    command.on.op.start(fill_and_count_rows(command))


@verb
def start_and_wait(command):
    return command.on.report(command.on.op.run(fill_and_count_rows(command)))


@verb
def wait(command):
    op, report, _ = command.on
    return report(op.wait(command.value("timeout")))


@verb
def await_(command):
    op, report, _ = command.on

    async def result():
        return await op

    return report(asyncio.run(result()))


@verb
def done(command):
    return {"done": int(command.on.op.done())}


@verb
def cancel(command):
    command.on.op.cancel()


@verb
def wait_any(command):
    ops = [objects[name].op for name in command["ops"].split(",")]
    return {"index": ops.index(pushmesh.wait_any(ops, command.value("timeout")))}


def answer(line):
    name, *words = line.split()
    try:
        fields = VERBS[name](Command(words)) or {}
    except pushmesh.Error as error:
        code = re.sub("(?<=.)([A-Z])", r"_\1", type(error).__name__).lower()
        peer = f"role={error.role or 'none'} rank={-1 if error.rank is None else error.rank}"
        return f"error code={code} {peer} message={hexadecimal(str(error).encode())}"
    return " ".join(["ok", *(f"{key}={value}" for key, value in fields.items())])


if __name__ == "__main__":
    for line in sys.stdin:
        print(answer(line), flush=True)
