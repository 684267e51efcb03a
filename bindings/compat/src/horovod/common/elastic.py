"""The state of elastic training, which can be committed, restored and given to other workers."""

from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle


class State:
    """The base of all states. A subclass provides `save`, `restore` and `sync`."""

    # `hvd.elastic.run` provides it while the function runs.
    _check_for_updates: Callable[[], None] | None = None

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Each is called when the workers have changed, before the state is synchronized."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        for callback in (self.reset, *self._reset_callbacks):
            callback()

    def commit(self) -> None:
        """Makes this the point to which a failure returns, and then checks for host updates."""
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises HostsUpdatedInterrupt if a worker is to join or leave. All workers call it."""
        if self._check_for_updates:
            self._check_for_updates()

    def save(self) -> None:
        """Keeps a copy of the state."""
        raise NotImplementedError

    def restore(self) -> None:
        """Returns to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every worker the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Runs before the reset callbacks."""


class ObjectState(State):
    """Each keyword becomes an attribute, whose value can be anything that cloudpickle takes."""

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: object
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._attribute_names = list(kwargs)
        self._assign(kwargs)
        self._saved_attributes = cloudpickle.dumps(kwargs)

    def save(self) -> None:
        self._saved_attributes = cloudpickle.dumps(self._attributes())

    def restore(self) -> None:
        self._assign(cloudpickle.loads(self._saved_attributes))

    def sync(self) -> None:
        self._assign(self._bcast_object(self._attributes()))

    def _attributes(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._attribute_names}

    def _assign(self, values: dict[str, object]) -> None:
        for name, value in values.items():
            setattr(self, name, value)
