"""The exceptions that programs catch."""

import pushmesh

HorovodInternalError = pushmesh.Error


class HostsUpdatedInterrupt(RuntimeError):
    """Workers are to join or leave. `hvd.elastic.run` then resets without undoing any work."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync
