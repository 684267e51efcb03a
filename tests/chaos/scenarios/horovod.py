"""An elastic Horovod program. The trial stands for its launcher, and restarts what gives up."""

import contextlib

import horovod.torch as hvd
import pushmesh
from scenarios.base import Scenario, export
from scenarios.training import Model


class Program:
    def __init__(self, agent):
        self._agent, self._model = agent, Model()
        named = self._model.named_parameters()
        self._optimizer = hvd.DistributedOptimizer(self._model.optimizer(), named)
        self._committed = 0

    def close(self):
        self._optimizer.close()

    def run(self):
        state = hvd.elastic.TorchState(self._model, self._optimizer)
        state.sync = self._reporting_errors()(state.sync)
        hvd.elastic.run(self._reporting_errors()(self._train))(state)

    @contextlib.contextmanager
    def _reporting_errors(self):
        try:
            yield
        except hvd.HorovodInternalError as error:
            assert isinstance(error, pushmesh.PeerLost), repr(error)  # noqa: PT017
            self._agent.lost(error)
            raise

    def _train(self, state):
        model = self._model
        ranks, checksums = zip(
            *hvd.allgather_object((self._agent.rank, model.checksum())), strict=True
        )
        assert len(set(checksums)) == 1, "the workers' states differ"
        assert ranks[hvd.rank()] == self._agent.rank
        assert model.step() >= self._committed - 1, f"commit {self._committed} was lost"
        while self._agent.next_step():
            before = model.weights()
            self._optimizer.zero_grad()
            model(self._agent.rank).backward()
            self._optimizer.step()
            model.check_step(before, ranks)
            self._agent.progress(tuple(sorted(ranks)))
            self._committed = model.step()
            state.commit()


class Main(Scenario):
    def __init__(self, rng):
        super().__init__(rng, rng.randint(2, 3), 4)

    def react(self, trial):
        for node in [node for node in trial.nodes if "given_up" in node.notes]:
            if not node.alive:
                del node.notes["given_up"]
                trial.start(node.slot)
            elif not node.leaving:
                trial.leave(node.slot)

    def worker(self, agent):
        export(agent.options | {"rank": agent.rank}, HOROVOD_ELASTIC="1")
        try:
            agent.join(hvd.init)
            if hvd.is_initialized():
                agent.tell("joined")
                with contextlib.closing(Program(agent)) as program:
                    program.run()
        except pushmesh.PeerLost as error:
            if error.role != "scheduler":
                raise
            agent.lost(error)
            agent.tell("given_up")
            agent.stopped.wait()
        _forget_worker()


def _forget_worker():
    """Horovod keeps its worker until the process exits, which is too late to look for leaks."""
    hvd.basics.session.stop()
    hvd.basics.session._member = hvd.basics.session.world = hvd.basics._elastic_job = None
    hvd.global_process_set._group = None
