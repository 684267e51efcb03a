"""Times training steps with a host for each of 4 workers and 4 servers, on links that are slow."""

import os
import secrets
import sys
from collections.abc import Iterator

import results

from programs import Report, on_netlab, python, reports_of

WORKERS = SERVERS = 4
#: The most that a DDP step may take, as a share of Gloo's.
TARGET = 0.8

#: The batches are small, so that the links are the bottleneck even where 8 hosts share 2 cores.
ROWS = {
    "step_embedding": ("--model=embedding", "--batch=8", "--iterations=7"),
    "step_resnet50": ("--model=resnet50", "--batch=1", "--iterations=3"),
}
#: What each trainer's step is divided by.
PEERS = {"gloo": "gloo", "ddp": "gloo", "optimizer": "gloo", "cross-barrier": "ddp"}


def measure(name: str) -> Iterator[Report]:
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="eth0")
    # torch's store warns of every address that has no name.
    os.environ.update(PUSHMESH_TOKEN=secrets.token_hex(16), TORCH_CPP_LOG_LEVEL="ERROR")
    bench = (sys.executable, "-m", "pushmesh", "bench", "train", *ROWS[name])
    options = (f"--trainer={','.join(PEERS)}", "--transport=tcp", "--json")
    node = (*python("netlab_node.py"), str(WORKERS), *bench, *options)
    printed = reports_of(on_netlab(WORKERS + SERVERS, *node))
    by_trainer = {each["trainer"]: each for each in printed if "trainer" in each}
    results.save({name: [by_trainer[each]["p50_us"] for each in ("ddp", "gloo")]})
    for trainer, peer in PEERS.items():
        result = by_trainer[trainer]
        yield {
            "row": name,
            "trainer": trainer,
            "p50_us": result["p50_us"],
            "communication_ms": result["all"]["communication_ms"]["mean"],
            "peer": peer,
            "ratio": result["p50_us"] / by_trainer[peer]["p50_us"],
        }


def describe(report: Report) -> str:
    trainer, ratio = report["trainer"], report["ratio"]
    verdict = f"<= {TARGET:<5} {'met' if ratio <= TARGET else 'MISSED'}" if trainer == "ddp" else ""
    times = (f"{report['p50_us'] / 1e3:.0f}", f"{report['communication_ms']:.0f}")
    against = "" if trainer == report["peer"] else f"{ratio:.2f} of {report['peer']}"
    return line(report["row"], trainer, *times, against, verdict)


def line(*cells: str) -> str:
    return "{:<15} {:<13} {:>8} {:>11}  {:<13} {}".format(*cells).rstrip()


HEADING = line("row", "trainer", "step, ms", "waiting, ms", "ratio", "target")
