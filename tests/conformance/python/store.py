"""The verbs of the store."""

from words import listed, objects, verb

_WORDS = ("dtype", "update", "consistency", "initializer")
_INTEGERS = ("width", "staleness", "seed", "copies")
_SWITCHES = ("dense", "mean", "maximize", "nesterov", "amsgrad", "decoupled")
_SPELLINGS = {
    "initializer": "init",
    "learning_rate": "lr",
    "learning_rate_decay": "lr_decay",
    "initial_accumulator": "initial_accumulator_value",
    "epsilon": "eps",
    "decoupled": "decoupled_weight_decay",
}


def _read(key, text):
    if key in _SWITCHES:
        return text == "1"
    return text if key in _WORDS else int(text) if key in _INTEGERS else float(text)


def _name(command):
    return bytes.fromhex(command["name"][1:]).decode()


def _tensors(command, *keys):
    return [command.memory(key).tensor if key in command else None for key in keys]


@verb
def open_table(command):
    given = {key: text for key, text in command.items() if key not in ("on", "as", "name")}
    keywords = {_SPELLINGS.get(key, key): _read(key, text) for key, text in given.items()}
    if "beta1" in keywords:
        keywords["betas"] = (keywords.pop("beta1"), keywords.pop("beta2"))
    table = objects[command["as"]] = command.on.table(_name(command), **keywords)
    return {"width": table.width, "dtype": table.dtype}


@verb
def table_push(command):
    command.on.push(*_tensors(command, "keys", "values"), **command.keywords("timeout"))


@verb
def table_assign(command):
    command.on.assign(*_tensors(command, "keys", "values"), **command.keywords("timeout"))


@verb
def table_pull(command):
    out = command.memory("out")
    command.on.pull(*_tensors(command, "keys"), out=out.tensor, **command.keywords("timeout"))
    return {"out": out.contents()}


@verb
def table_push_pull(command):
    out, tensors = command.memory("out"), _tensors(command, "keys", "values", "pull_keys")
    command.on.push_pull(*tensors, out=out.tensor, **command.keywords("timeout"))
    return {"out": out.contents()}


@verb
def set_learning_rate(command):
    command.on.lr = float(command["learning_rate"])


@verb
def table_describe(command):
    declaration = command.on.declaration
    return {
        "seed": declaration.get("seed", 0),
        "copies": declaration.get("copies", 1),
        "maximize": int(declaration.get("maximize", False)),
        "learning_rate": f"{command.on.lr or 0:.6f}",
        "weight_decay": f"{declaration.get('weight_decay', 0):.6f}",
    }


@verb
def table_leave(command):
    command.on.leave(**command.keywords("timeout"))


@verb
def table_query(command):
    stats = command.on.stats(**command.keywords("timeout"))
    return {
        "rows": stats.rows,
        "step": stats.step,
        "server_rows": listed(stats.server_rows),
        "copies": stats.copies,
    }


@verb
def drop_table(command):
    command.on.drop_table(_name(command), **command.keywords("timeout"))


@verb
def save_tables(command):
    command.on.save_tables(_name(command), **command.keywords("timeout"))


@verb
def restore_tables(command):
    command.on.restore_tables(_name(command), **command.keywords("timeout"))
