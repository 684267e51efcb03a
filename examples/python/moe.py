"""Generates text with a mixture-of-experts model, while a server is killed and another is added.

Attention runs on 2 workers, and each expert on 2 of 3 servers. Each prompt is a micro-batch: while
the servers work on one, its worker attends to another. At the end the tokens are compared with
those of the undivided model.

    pip install '.[example,torch]'
    python examples/python/moe.py ["A prompt" ...]
"""

import argparse
import contextlib
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from tokenizers import Tokenizer

import pushmesh
from generate import PROMPTS, Tokens, compare, find_model
from granite import Attention, Text, generate_undivided, load_experts, read_config
from pushmesh.experts import Dispatcher, serve

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORKERS = 2
SERVERS = 3
NEWCOMER = SERVERS  # The rank of the server that is added.
JOB = {"workers": WORKERS, "servers": SERVERS, "max_servers": SERVERS + 1}

torch.set_num_threads(1)  # The processes share this machine's cores.


def run_server(scheduler: str, rank: int, folder: Path) -> None:
    """Each server lacks another third of the experts. The newcomer has those of server 0."""
    numbers = range(read_config(folder).num_local_experts)
    experts = load_experts(folder, [n for n in numbers if n % SERVERS != rank % SERVERS])
    with pushmesh.Server(scheduler=scheduler, rank=rank, **JOB) as server:
        serve(server, experts, framework="torch")


def wait_for_newcomer(dispatcher: Dispatcher) -> None:
    """A service need not. But a short text could end first, and show nothing of that server."""
    deadline = time.monotonic() + 120
    while NEWCOMER not in dispatcher.placement:
        if time.monotonic() > deadline:
            raise TimeoutError(f"server {NEWCOMER} did not start")
        time.sleep(0.01)


def run_worker(
    scheduler: str,
    rank: int,
    folder: Path,
    prompts: list[Tokens],
    count: int,
    disturb: Callable[[], None] | None = None,
) -> list[Tokens]:
    """Adds `count` tokens to each prompt, and calls `disturb` a third of the way through."""
    attention, texts = Attention(folder), [Text(prompt) for prompt in prompts]
    answers: Counter[int] = Counter()
    with pushmesh.Worker(scheduler=scheduler, rank=rank, **JOB) as worker:
        # On shared cores a slow server is usually just waiting for its turn, so ask no other.
        dispatcher = Dispatcher(worker, hedge_after=None)
        for token in range(count):
            if token == count - 1:
                wait_for_newcomer(dispatcher)
            steps = [attention.step(text) for text in texts]
            in_flight = {dispatcher.dispatch_async(*next(step)): step for step in steps}
            if disturb and token == count // 3:
                disturb()
            while in_flight:
                call = dispatcher.wait_any(in_flight)
                step, sums = in_flight.pop(call), call.wait()
                answers.update(call.servers)
                with contextlib.suppress(StopIteration):  # This text has its token.
                    in_flight[dispatcher.dispatch_async(*step.send(sums))] = step
    print(f"worker {rank}: answers from each server: {dict(sorted(answers.items()))}", flush=True)
    return [text.tokens for text in texts]


def generate_divided(folder: Path, prompts: list[Tokens], count: int) -> list[Tokens]:
    """Runs the job. This process is its scheduler and worker 0."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch"])
    with (
        ProcessPoolExecutor(WORKERS - 1, processes) as pool,
        pushmesh.Scheduler(scheduler="127.0.0.1:0", **JOB) as scheduler,
    ):

        def start_server(rank: int) -> BaseProcess:
            arguments = scheduler.address, rank, folder
            server = processes.Process(target=run_server, args=arguments, daemon=True)
            server.start()
            return server

        def disturb() -> None:
            print(f"killing server 0, and adding server {NEWCOMER}", flush=True)
            servers[0].kill()
            start_server(NEWCOMER)

        servers = [start_server(rank) for rank in range(SERVERS)]
        others = [
            pool.submit(run_worker, scheduler.address, rank, folder, prompts[rank::WORKERS], count)
            for rank in range(1, WORKERS)
        ]
        texts = list(prompts)
        texts[::WORKERS] = run_worker(
            scheduler.address, 0, folder, texts[::WORKERS], count, disturb
        )
        for rank, other in enumerate(others, 1):
            texts[rank::WORKERS] = other.result()
        return texts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="texts to continue")
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--tokens", type=int, default=12, help="how many to add to each prompt")
    arguments = parser.parse_args()
    if arguments.tokens < 2 or not all(arguments.prompts):
        parser.error("--tokens must be at least 2, and no prompt may be empty")

    folder, count = find_model(arguments.model), arguments.tokens
    read_config(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # A separate step from tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    prompts = [list(tokenizer.encode(prompt).ids) for prompt in arguments.prompts]
    texts = generate_divided(folder, prompts, count)
    compare(tokenizer, texts, generate_undivided(folder, prompts, count), count)


if __name__ == "__main__":
    main()
