"""What the nodes of a trial do. Each module has a subclass of Scenario, called Main."""

import importlib

#: Each scenario's share of the trials. Those that need torch cost more, and get few.
SHARES = {
    "service": 30,
    "collectives": 22,
    "experts": 10,
    "tables": 20,
    "stepped_tables": 8,
    "optimizer": 2.5,
    "ddp": 3,
    "torchft": 2,
    "horovod": 2.5,
}


def load(name):
    return importlib.import_module(f"scenarios.{name}").Main
