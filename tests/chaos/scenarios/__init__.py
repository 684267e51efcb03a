"""What the nodes of a trial do. Each module has a subclass of Scenario, called Main."""

import importlib

#: Each scenario's share of the trials. Those that need torch cost more, and get few.
SHARES = {
    "service": 26,
    "collectives": 20,
    "experts": 10,
    "tables": 20,
    "stepped_tables": 12,
    "optimizer": 3,
    "ddp": 3,
    "torchft": 3,
    "horovod": 3,
}


def load(name):
    return importlib.import_module(f"scenarios.{name}").Main
