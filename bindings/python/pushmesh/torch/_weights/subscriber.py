"""The reader's side."""

import functools
import math
import threading
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

from ... import Closed, InvalidArgument, Mismatch, PeerLost, RemoteError
from ..._types import Option
from .download import Download, Superseded
from .fsdp import require_resharded
from .manifest import Manifest
from .members import Members
from .messages import Message
from .plan import Target, targets_for
from .relay import Relay
from .state import State, Weight, entries_of, require_own, synchronize, weights_of
from .trainer import NO_DEADLINE, Deadline, Trainer


class Received(NamedTuple):
    """The bytes of a fetch, by where they came from."""

    from_trainer: int
    from_readers: int


class WeightSubscriber:
    """Fetches what the `WeightPublisher` at `address` publishes, and passes it on to other readers.

    The ranks of `group`, by default those of the DTensors' meshes, fetch together and get the same
    version, unless `collective` is false. With `atomic`, no tensor changes until a version is
    complete in host memory; that copy is kept, and is what other readers read. Without `relay`,
    they read nothing from this one. Another reader is given up as a source after `patience` seconds
    of silence. Other keywords are options.
    """

    def __init__(
        self,
        address: str,
        *,
        group: dist.ProcessGroup | None = None,
        collective: bool = True,
        atomic: bool = False,
        relay: bool = True,
        patience: float = 5.0,
        **options: Option,
    ) -> None:
        if not (isinstance(patience, int | float) and 0 < patience < math.inf):
            raise InvalidArgument(
                f"patience must be a positive number of seconds, not {patience!r}"
            )
        self._members = None  # Those of each fetch's DTensors.
        if group is not None or not collective:
            self._members = Members([group] if collective else [])
        self._atomic, self._relays = atomic, relay
        self._lock = threading.RLock()  # A signal handler may call `close` during a fetch.
        self._relay: Relay | None = None
        self._version: int | None = None
        self._received = Received(0, 0)
        self._has_written = False
        self._connect = functools.partial(Trainer, address, patience, options)
        # Each `wait` in progress has connections of its own, so that it holds up no other call.
        self._watchers: list[Trainer] = []
        self._idle_watchers: list[Trainer] = []
        self._trainer = self._connect()
        try:
            self._trainer.peer(address).wait_ready()
        except BaseException:
            self._trainer.close()
            raise

    @property
    def version(self) -> int | None:
        """The version that the tensors hold. It is None after a fetch that failed part-way."""
        return self._version

    @property
    def received(self) -> Received:
        """Where the bytes of the last version that was fetched came from."""
        return self._received

    def wait(self, newer_than: int | None = None, *, timeout: float | None = None) -> int:
        """Returns the latest version's number, once that is above `newer_than`."""
        deadline, above = Deadline(timeout), _bound("newer_than", newer_than)
        try:
            watcher = self._idle_watchers.pop()
        except IndexError:
            self._watchers.append(watcher := self._connect())
        try:
            if not self._trainer.close.alive:  # Only now, in case `close` has missed the watcher.
                watcher.close()
            self._require_open()
            return int(watcher.ask_until_published(deadline, "latest", newer_than=above))
        finally:
            self._idle_watchers.append(watcher)

    def fetch(
        self,
        state: State,
        *,
        version: int | None = None,
        newer_than: int | None = None,
        strict: bool = True,
        timeout: float | None = None,
    ) -> int:
        """Fills a module's or a state_dict's tensors with one version, and returns its number.

        That is the latest, once there is one above `newer_than`, or else exactly `version`.
        `timeout` limits the wait for it, not its transfer. Without `strict`, the version may have
        tensors that `state` lacks. Do not use the tensors meanwhile, nor after an error that leaves
        `self.version` at None.

        It refuses:

        - Weights that `state` ties but the trainer does not.
        - Tensors that overlap in memory, unless they are the same view.
        - A module whose `state_dict()` returns copies, as under FSDP1. Fetch into a state_dict,
          and load that.
        - The state_dict of an FSDP2 module whose parameters are still gathered after a forward
          pass. Pass the module itself. This check misses modules that `gc.freeze()` hides, or
          whose `reshard_after_forward` is a number.
        """
        entries = functools.cache(lambda: entries_of(state))
        members = self._members or Members.of_meshes(entries().values())
        weights: dict[str, Weight] = {}
        deadline = NO_DEADLINE

        # Whatever can fail on one member alone is a step of `members.each`, so that all raise.
        def request() -> tuple[int | None, int]:
            nonlocal deadline
            self._require_open()
            deadline = Deadline(timeout)
            weights.update(weights_of(entries()))
            if isinstance(state, torch.nn.Module):
                require_own(state, weights)
            else:
                require_resharded(state)
            return version, _fetch_bound(version, newer_than)

        def choose() -> int:
            lease = {"newer_than": above, "seconds": self._trainer.patience}
            latest = self._trainer.ask_until_published(deadline, "lease", **lease)["version"]
            return int(latest) if version is None else version

        with self._lock:
            self._has_written = False
            try:
                above = _agreed_bound(members.each(request))
                while True:
                    chosen: int = min(members.each(choose))
                    if self._attempt(members, chosen, weights, strict):
                        return chosen
                    deadline = NO_DEADLINE
                    members.each(lambda: self._check_retry(version))
            except BaseException as error:
                if self._has_written:
                    self._stop_relaying()
                    error.add_note("The tensors hold no whole version until a fetch succeeds.")
                else:
                    error.add_note("The fetch has changed no tensor.")
                raise
            finally:
                if self._trainer.close.alive:
                    self._trainer.tell(self._trainer.address, "release")

    def stop_relaying(self) -> None:
        """Lets go of the last fetch's tensors. Call it before native code frees or unmaps them."""
        with self._lock:
            self._stop_relaying()

    def close(self) -> None:
        """Stops relaying, and ends a call in another thread with Closed. It may be repeated."""
        self._trainer.close()
        for watcher in self._watchers:
            watcher.close()
        self.stop_relaying()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._trainer.close.alive:
            raise Closed("the subscriber is closed")

    def _attempt(
        self, members: Members, version: int, weights: dict[str, Weight], strict: bool
    ) -> bool:
        """Returns whether all members have the version. If not, trying again may help."""
        planned: list[tuple[Message, Manifest]] = []
        targets: list[Target] = []
        landing: list[Target] = []

        def plan() -> None:
            offer = self._trainer.lease(version)
            if offer is None:
                raise Superseded
            manifest = self._trainer.manifest(offer)
            targets.extend(targets_for(weights, manifest, version, strict))
            planned.append((offer, manifest))

        @torch.inference_mode()
        def download() -> None:
            self._stop_relaying()
            synchronize(target.tensor for target in targets)
            landing.extend(map(_on_host, targets) if self._atomic else targets)
            if not self._atomic:
                self._version, self._has_written = None, True
            self._download(*planned[0], landing)

        @torch.inference_mode()
        def commit() -> None:
            if self._atomic:
                self._version, self._has_written = None, True
                for target, copy in zip(targets, landing, strict=True):
                    target.tensor.copy_(copy.tensor)
            synchronize(target.tensor for target in targets)
            if not self._relays:
                self._stop_relaying()

        def everywhere(step: Callable[[], None]) -> bool:
            return all(members.each(lambda: self._completes(step, version)))

        if not (everywhere(plan) and everywhere(download)):
            return False
        members.each(commit)
        self._version = version
        return True

    def _download(self, offer: Message, manifest: Manifest, targets: list[Target]) -> None:
        own = self._relay = Relay(
            self._trainer.endpoint, targets, manifest.piece_limit, self._relays
        )
        download = Download(self._trainer, offer, manifest, targets, own)
        try:
            download.run()
        except BaseException:
            self._stop_relaying()
            raise
        self._received = Received(download.from_trainer, download.from_readers)

    def _completes(self, step: Callable[[], None], version: int) -> bool:
        """Runs `step`. Returns False for a failure that another attempt can get past."""
        try:
            step()
        except Superseded:
            return False
        except (InvalidArgument, RemoteError):  # What reading a withdrawn snapshot raises.
            if self._trainer.lease(version) is None:
                return False
            raise
        except PeerLost:
            if self._trainer.reconnect():
                return False
            raise
        return True

    def _check_retry(self, version: int | None) -> None:
        if version is not None and self._trainer.lease(version) is None:
            raise RemoteError(f"the trainer does not have version {version} any more")

    def _stop_relaying(self) -> None:
        relay, self._relay = self._relay, None
        if relay is not None:
            relay.close()


WeightSubscriber.__module__ = "pushmesh.torch"


def _bound(name: str, version: int | None) -> int:
    if version is not None and (type(version) is not int or version < 0):
        raise InvalidArgument(f"{name} must be the number of a version, not {version!r:.80}")
    return -1 if version is None else version


def _fetch_bound(version: int | None, newer_than: int | None) -> int:
    """The fetch can begin once the latest version is above this."""
    if version is None:
        return _bound("newer_than", newer_than)
    if newer_than is not None:
        raise InvalidArgument("fetch takes version or newer_than, not both")
    return _bound("version", version) - 1


def _agreed_bound(requests: list[tuple[int | None, int]]) -> int:
    """Takes each member's `version` and bound."""
    versions = dict.fromkeys(version for version, _ in requests)
    if len(versions) > 1:
        listed = " and ".join("the latest" if each is None else str(each) for each in versions)
        raise Mismatch(f"the ranks that fetch together ask for different versions: {listed}")
    return max(bound for _, bound in requests)


def _on_host(target: Target) -> Target:
    copy = torch.empty(target.box.shape, dtype=target.tensor.dtype, device="cpu")
    return target._replace(tensor=copy)
