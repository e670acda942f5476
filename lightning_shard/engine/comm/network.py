"""The engine's own process groups, and what becomes of them when a rank fails.

Note [Failures]
A rank that fails *stops* the network: it leaves its reason in the store and closes its gloo connections. Whoever waits
on those wakes at once, reads the reason and closes its own, so the news spreads without any collective.

NCCL is different. `wait` holds up a stream, so the host runs ahead and blocks somewhere else, where no closed
connection wakes it. There the watchdog finds the reason in the store, logs it, and after a while *aborts* the groups.
An aborted transfer leaves its output undefined. If the host had awaited it, the device has computed with that output,
and the model is *damaged*: it is neither saved nor trained further.

Recovery replaces all gloo groups. It keeps the others only if none was aborted and, in each, all ranks have entered
the same number of collectives. Otherwise a new collective would be paired with a stale one.
"""

from __future__ import annotations

import contextlib
import json
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lightning_shard._compat.distributed_private import GROUP_NAMES, collectives_entered, default_timeout
from lightning_shard.engine.comm import groups, interface
from lightning_shard.engine.comm.groups import Partition
from lightning_shard.engine.comm.store import Notes, poll
from lightning_shard.engine.comm.user_groups import UserGroups, keeps_count
from lightning_shard.errors import RankFailure

log = logging.getLogger("lightning_shard")
RECOVERY_SECONDS = 10.0


class Communicator:
    """One process group of ours. It is held weakly, so that `destroy_process_group` can free its port."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.reference = weakref.ref(group)
        self.name = group.group_name
        self.is_gloo = groups.is_gloo(group)
        self.issued = 0  # transfers, since the ranks last connected
        self.is_aborted = False


@dataclass
class GroupHandle:
    """What a mesh keeps, since recovery may replace the group."""

    communicator: Communicator
    is_damaged: bool = False


Ticket = tuple[Communicator, int]  # a transfer's place on its communicator, which is the same on all of its ranks


class Network:
    def __init__(self, timeout: timedelta | None) -> None:
        self.distributed = dist.is_initialized()
        self.rank = dist.get_rank() if self.distributed else 0
        self.size = dist.get_world_size() if self.distributed else 1
        self.timeout = timeout or (default_timeout() if self.distributed else None)
        self.user_groups = UserGroups(self.rank)
        self.user_collectives = self.user_groups.total
        self.cause: str | None = None  # why the network has stopped
        self.failure: str | None = None  # the same, once the program has been told by an exception
        self.describe_absence: Callable[[], str] = str  # see peers.py
        self.mid_collective = False  # a failure now leaves a request half handled
        self.last_issued: Ticket | None = None
        self.awaited: Ticket | None = None  # while the host is in `wait`
        self.waits = 0
        self.lock = threading.RLock()  # keeps the watchdog out while groups are closed or replaced
        self._queued: deque[torch.Future[Any]] = deque()  # of transfers that the host has awaited
        self._is_damaged = self._replaced_groups = self._closed_user_groups = False
        self._user_operations_at_stop: dict[str, int] = {}
        self._default = weakref.ref(dist.group.WORLD) if dist.group.WORLD is not None else None
        self._groups: dict[tuple[Partition, str | None, str], GroupHandle] = {}
        self._device_meshes: dict[tuple[str, int], DeviceMesh] = {}
        self._attempts = 0
        if self.distributed:
            self.notes = Notes()
            self._address = interface.address_for_other_nodes(self.notes)
            self.own_address = self._address or "127.0.0.1"
            self._host = GroupHandle(Communicator(groups.make_host_group(self.timeout, self.notes, self._address)))
        self.node_of = groups.find_nodes(self.host_group) if self.size > 1 else [0]

    @property
    def current(self) -> bool:
        """Whether the default process group is still the one that this network was made for."""
        world = dist.GroupMember.WORLD
        return world is None if self._default is None else world is not None and world is self._default()

    @property
    def host_group(self) -> dist.ProcessGroup:
        """All ranks, on gloo."""
        group = self._host.communicator.reference()
        if group is None or group not in GROUP_NAMES:
            raise _destroyed()
        return group

    @property
    def communicators(self) -> list[Communicator]:
        """Those that carry weights and gradients."""
        return [handle.communicator for handle in list(self._groups.values())]

    @property
    def is_on_gloo(self) -> bool:
        return all(communicator.is_gloo for communicator in self.communicators)

    @property
    def unfinished(self) -> torch.Future[Any] | None:
        """The first transfer that holds up the device."""
        return next((future for future in list(self._queued) if not future.done()), None)

    def add(self, partition: Sequence[Sequence[int]], device_type: str, lane: str = "") -> GroupHandle:
        """Makes a group of each part, on the default group's backend for such devices. Collective.

        Equal partitions share their groups, unless they are given different lanes.
        """
        key = tuple(map(tuple, partition)), groups.backend_for(device_type), lane
        if key not in self._groups:
            self._groups[key] = GroupHandle(self._connect(*key[:2], may_split=not self._replaced_groups))
        return self._groups[key]

    def device_mesh(self, device_type: str, tensor_parallel_size: int) -> DeviceMesh:
        """For the user's `parallelize_module`. Its groups are made once. Collective."""
        key = (device_type, tensor_parallel_size)
        if key not in self._device_meshes:
            shape = (self.size // tensor_parallel_size, tensor_parallel_size)
            names = ("data_parallel", "tensor_parallel")
            self._device_meshes[key] = init_device_mesh(device_type, shape, mesh_dim_names=names)
        for group in self._device_meshes[key].get_all_groups():
            if group is not dist.group.WORLD:
                self._set_timeout(group)
        return self._device_meshes[key]

    def issue(self, handle: GroupHandle) -> dist.ProcessGroup:
        """The group for one transfer, whose ticket is then `last_issued`. All ranks of the group call this alike."""
        communicator = handle.communicator
        group = communicator.reference()
        if handle.is_damaged:
            raise RuntimeError(
                "A failure cut off transfers whose results this model had already used, so its values cannot be "
                "trusted. Build the model anew, and resume from the last checkpoint."
            )
        if group is None or group not in GROUP_NAMES:
            raise _destroyed()
        if communicator.is_aborted:
            raise self.explain(RuntimeError("The process group was aborted."))
        communicator.issued += 1
        self.last_issued = communicator, communicator.issued
        return group

    def wait(self, works: Iterable[dist.Work | None], ticket: Ticket | None = None) -> None:
        """`ticket` is that of the transfer. Messages on the host group have none."""
        self.awaited = ticket
        last = None
        try:
            for work in works:
                if work is not None:
                    work.wait()
                    last = work
        except RankFailure:
            raise
        except RuntimeError as error:
            if ticket is not None and ticket[0] not in self.communicators:  # its successor is sound, and must go on
                raise RankFailure(f"An earlier failure has cut off this transfer: {error}") from error
            raise self.explain(error) from error
        finally:
            self.awaited = None
            self.waits = self.waits + 1
        if ticket is not None and not ticket[0].is_gloo:
            if last is not None and self.size > 1 and not last.is_completed():
                self._note_queued(last)
            if ticket[0].is_aborted:
                raise self.explain(RuntimeError("The process group was aborted."))

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Around a collective on the default group: an error of the transport becomes a `RankFailure`."""
        try:
            yield
        except RuntimeError as error:
            if self.is_of_transport(error):
                raise self.explain(error) from error
            raise

    def is_of_transport(self, error: RuntimeError) -> bool:
        """gloo raises a plain RuntimeError, and the connections of a rank that has died close one after the other."""
        if isinstance(error, RankFailure) or self.size == 1 or not self.current:
            return False
        return isinstance(error, dist.DistError) or poll(lambda: groups.has_lost_a_peer(self.host_group), 1.0)

    def explain(self, error: RuntimeError) -> RankFailure:
        """The failure behind an error of the transport."""
        reason = self.cause or (self.notes.read("failure") if self.distributed else None)
        reason = reason or f"{self.describe_absence()} The transport said: {error}"
        self.fail(reason)
        return RankFailure(reason)

    def fail_with(self, error: BaseException) -> None:
        if self._closed_user_groups and self.failure is None and type(error) is RuntimeError:
            error.args = (f"{self.cause} The transport said: {error}",)  # the watchdog has ended the user's wait
        self.fail(f"Rank {self.rank} failed with {type(error).__name__}: {error}")

    def fail(self, reason: str) -> None:
        """Tells the other ranks that this one has stopped. It never waits for them."""
        if self.failure is None and self.size > 1:
            self.failure = self.cause or reason
            # Lightning tears down before it raises, and that waits for the device.
            self.stop(reason, logged=not self.is_on_gloo)

    def stop(self, reason: str, logged: bool) -> None:
        """See Note [Failures]. The program hears of it at its next collective."""
        with self.lock:
            if self.cause is not None:
                return
            self.cause = reason
            if logged:
                log.error("Rank %d stops. %s", self.rank, reason)
            if not self.current:
                return
            self._user_operations_at_stop = self.user_groups.operations()
            counts = json.dumps(self._user_operations_at_stop)
            self.notes.write_first("first to stop", counts)  # before another rank can hear of it, and write its own
            self.notes.write_first("failure", reason)
            for communicator in (self._host.communicator, *self.communicators):
                if communicator.is_gloo and (group := communicator.reference()) is not None:
                    groups.close_connections(group)
            self.notes.write(["last to stop"], counts)

    def unmatched_user_groups(self) -> list[dist.ProcessGroup]:
        """After a stop: those in which this rank had entered a collective that another had not."""
        others = [json.loads(self.notes.read(key) or "{}") for key in ("first to stop", "last to stop")]
        return [
            group
            for name, group in self.user_groups.by_name().items()
            if any(name in theirs and theirs[name] < self._user_operations_at_stop.get(name, 0) for theirs in others)
        ]

    def abort(self, user_groups: Collection[dist.ProcessGroup] = ()) -> None:
        """Ends every wait on our groups, and on these of the user's. See Note [Failures]."""
        with self.lock:
            chosen = [group for group in user_groups if not groups.is_gloo(group)]
            self._is_damaged |= bool(chosen) or self.unfinished is not None
            for communicator in self.communicators:
                if not (communicator.is_gloo or communicator.is_aborted):
                    communicator.is_aborted = True
                    chosen += filter(None, [communicator.reference()])
            groups.abort(chosen)
            self._queued = deque()
            for group in filter(groups.is_gloo, user_groups):
                self._closed_user_groups = True
                groups.close_connections(group)

    def recover(self, seconds: float = RECOVERY_SECONDS) -> bool:
        """After a failure, connects again if every rank comes here within `seconds`, and it is safe to go on."""
        if self.failure is None:
            return True
        if not self.current:
            return False
        willing = poll(lambda: self.unfinished is None, seconds) and not (self.mid_collective or self._is_damaged)
        # The user's groups cannot be replaced, and saving needs the default one.
        theirs = self.user_groups.by_name()
        counts = {name: collectives_entered(group) for name, group in theirs.items() if not groups.is_gloo(group)}
        self._attempts += 1
        if not self.notes.vote(f"recovery/{self._attempts}", willing, counts, seconds):
            return False
        self.reconnect()
        return True

    def reconnect(self) -> None:
        """Replaces the groups that a failure may have closed or left out of step. Collective."""
        with self.lock:
            dist.destroy_process_group(self.host_group)
            self.notes = Notes()
            self._host.communicator = Communicator(groups.make_host_group(self.timeout, self.notes, self._address))
            in_step, is_damaged = self._compare_communicators()
            if not in_step:
                self.abort()
            for key, handle in list(self._groups.items()):
                group = handle.communicator.reference()
                assert group is not None
                if in_step and not (is_damaged or handle.communicator.is_gloo):
                    handle.communicator.issued = 0
                    self._set_timeout(group)
                    continue
                dist.destroy_process_group(group)
                self._replaced_groups = True
                if is_damaged:
                    self._groups.pop(key).is_damaged = True
                else:
                    handle.communicator = self._connect(*key[:2], may_split=False)
            self.cause = self.failure = None
            self.mid_collective = False
            self._is_damaged = False
            self._attempts = 0

    def _compare_communicators(self) -> tuple[bool, bool]:
        """Whether those that are not on gloo are in step, and whether the model is damaged. Collective."""
        counts: dict[str, int | None] = {}
        for communicator in self.communicators:
            if not communicator.is_gloo and (group := communicator.reference()) is not None:
                is_known = not communicator.is_aborted and keeps_count(group)
                counts[communicator.name] = collectives_entered(group) if is_known else None
        if not counts:
            return True, False
        is_behind = not poll(lambda: self.unfinished is None, RECOVERY_SECONDS / 10)
        everyone: list[Any] = [None] * self.size
        with torch.inference_mode(False):
            dist.all_gather_object(everyone, (counts, is_behind, self._is_damaged), self.host_group)
        facts = {fact for theirs, _, _ in everyone for fact in theirs.items()}
        in_step = len(facts) == len(dict(facts)) and None not in dict(facts).values()
        return in_step, any(is_damaged or (is_behind and not in_step) for _, is_behind, is_damaged in everyone)

    def _connect(self, partition: Partition, backend: str | None, may_split: bool) -> Communicator:
        """`split_group` names a group after its ranks and the number of groups, so it cannot replace one."""
        communicator = Communicator(groups.make_group(partition, backend, self.timeout, self.notes, may_split))
        if communicator.is_gloo:
            self.notes.barrier()  # as for the host group
        return communicator

    def _set_timeout(self, group: dist.ProcessGroup) -> None:
        if self.timeout is not None:
            with contextlib.suppress(RuntimeError):  # the backend has no such setting
                group.set_timeout(self.timeout)

    def _note_queued(self, work: dist.Work) -> None:
        """The future holds no tensor, and asking it makes no call to CUDA, which another thread must avoid."""
        queued = self._queued
        while queued and queued[0].done():
            queued.popleft()
        try:
            future = work.get_future_result()  # type: ignore[attr-defined]
        except RuntimeError:  # only NCCL has it
            return
        queued.append(future)


def _destroyed() -> RuntimeError:
    return RuntimeError(
        "This model or optimizer is sharded over a process group that has been destroyed. "
        "Save it, or call full_state_dict(model), before destroy_process_group()."
    )
