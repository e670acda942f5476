"""Keeps all ranks issuing the same collectives in the same order, whichever way each goes through the model.

Note [Rounds]
No rank starts a collective on its own. It enters a *round*, in which the ranks exchange one small message on gloo. Each
brings either a *request* ("all-gather unit 3") or the label of the *rendezvous* at which it waits for the others ("the
optimizer step"). All ranks then handle the most urgent request together, and whoever is not done enters the next round.
When no request is left, all ranks are at a rendezvous. If it is the same one, they go on. If not, each raises an error
that says where every rank is. So a rank that waits at a rendezvous still serves a rank that needs its shards.

Requests that come in the same order step after step are agreed once, and then need no round: see Note [Replay].
Most requests can do without the other ranks, if those do not come: see Note [Withdrawal].
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_shard._compat.subclass_private import outside_transforms
from lightning_shard._compat.torch_private import in_backward, is_tracing
from lightning_shard.engine.comm.before_collectives import call_before_collectives
from lightning_shard.engine.comm.messages import (
    INTEGERS,
    MESSAGE_BYTES,
    exchange_messages,
    pack_masks,
    spread,
    unpack_masks,
)
from lightning_shard.engine.comm.model_streams import ModelStreams
from lightning_shard.engine.comm.network import Network
from lightning_shard.engine.comm.peers import Peers
from lightning_shard.engine.comm.profiling import waiting
from lightning_shard.engine.comm.requests import (
    CHANNEL_BITS,
    DETAIL_BITS,
    PATIENCE,
    POLLS,
    REPLAYABLE,
    Request,
    decode,
    encode,
)
from lightning_shard.engine.comm.schedule import WANTED_BITS, Schedule, log
from lightning_shard.engine.comm.serving import Offer, Refused
from lightning_shard.engine.comm.watchdog import Watchdog
from lightning_shard.errors import RankFailure, RanksDiverged

T = TypeVar("T")

# The lowest bits of a round's message.
_HAS_NEW_TAILS, _LOST_A_MODEL, _WITHDRAWN = 1, 2, 4
_FLAG_BITS = 3
_MASK_BITS = 8 * (MESSAGE_BYTES - INTEGERS.size) - _FLAG_BITS - WANTED_BITS


class Answer(NamedTuple):
    result: Any  # what this rank's handler returned
    unanimous: bool  # all ranks are known to have made the request, with the same detail


class Masks(NamedTuple):
    """Bits whose union over the ranks travels with a rendezvous."""

    read: Callable[[], list[int]]  # it is called anew after each request that the rank has served meanwhile
    widths: list[int]


class Channel:
    """One sharded model's requests, and who handles each kind. Making one is collective."""

    def __init__(self, control: Control, streams: ModelStreams, replay: bool = True) -> None:
        self.handlers: dict[Request, Callable[[int], Any]] = dict.fromkeys(POLLS, lambda index: None)
        self.offers: dict[str, Callable[..., Offer]] = {}  # what other ranks may fetch, by kind
        self.streams = streams
        self.replay = replay
        self._control = control
        self._number = control.register(self)
        self._is_alone = control.network.size == 1
        self.has_fetched = False  # since it last let the others catch up

    def request(self, kind: Request, index: int, purpose: str, detail: str = "") -> Answer:
        """Not collective: it returns once all ranks are bound to run the handler, and this one has."""
        if self._is_alone and not is_tracing():
            return Answer(self.handlers[kind](index), True)
        answer = self._control.request(encode(self._number, kind, index, detail), purpose, None)
        assert answer is not None
        return answer

    def try_request(self, kind: Request, index: int, purpose: str, detail: str = "") -> Answer | None:
        """As `request`, but None if no rank is going to run the handler: see Note [Withdrawal]."""
        if self._is_alone and not is_tracing():
            return Answer(self.handlers[kind](index), True) if self._control.network.current else None
        return self._control.request(encode(self._number, kind, index, detail), purpose, PATIENCE[kind])

    def fetch(self, rank: int, name: Sequence[Any], version: int) -> Tensor:
        """What the rank offers under this name, on the host."""
        self.has_fetched = True
        return self._control.peers.fetch(rank, self._number, name, version)

    def before_edit(self, subject: str, detail: str = "") -> None:
        """Before the ranks change their parts of a gradient or of optimizer state. Every rank's reads come first."""
        answer = self.try_request(Request.EDIT, 0, f"its edit of {subject}", detail)
        if answer is None or not answer.unanimous:
            error = RanksDiverged(
                f"{subject} was edited on some ranks only, but each rank keeps a part of it. Edit it on all ranks "
                "alike: lightning_shard.gathered is only for parameters."
            )
            self._control.network.fail_with(error)
            raise error

    def let_others_catch_up(self) -> None:
        """Before a backward pass without a rendezvous. If this rank has fetched, another may still have to read."""
        if self.has_fetched:
            self.has_fetched = False
            self.try_request(Request.CATCH_UP, 0, "slower ranks' reads")

    def begin_backward(self, label: str, insist: bool, signal: int) -> int | None:
        """A rendezvous, after which this model's reductions may be replayed. Returns the highest signal, or None.

        Another rank's backward may come to a collective of the user's before its first gradient. Unless this rank
        insists, it then goes on, and asks again later.
        """
        patience = None if insist else math.inf
        outcome = self._control.try_meet(label, patience, signal, entering=self._number, is_head=True)
        return None if outcome is None else outcome[0]

    def end_backward(self, label: str, masks: Masks) -> list[int]:
        return self._control.meet(label, masks=masks, leaving=self._number)[1]


class Control:
    def __init__(self, timeout: timedelta | None) -> None:
        self.network = Network(timeout)
        self.schedule = Schedule()
        self._channels: dict[int, weakref.ref[Channel]] = {}
        self._next_channel = 0
        self._in_backward: frozenset[int] = frozenset()
        self._serving: list[Channel | None] = []  # while requests are due, their models must not be collected
        self._user_collectives = 0
        self._new_tails: set[int] = set()
        self._trainer = os.getpid(), threading.get_ident()  # the thread that last came to a rendezvous
        self.peers = Peers(self.network, self._offers, self._has_offers)
        self._watchdog = Watchdog(self.network, self.peers)
        if self.network.size > 1:
            self.peers.connect(self.all_gather_object)
            call_before_collectives(self._before_collective, while_filled=self.schedule.due)

    @property
    def group(self) -> dist.ProcessGroup:
        return self.network.host_group

    def register(self, channel: Channel) -> int:
        """Gives a channel the number by which all ranks know it. Collective."""
        number = int(self.maximum(torch.tensor([self._next_channel], device="cpu")))
        self._next_channel = (number + 1) % 2**CHANNEL_BITS
        self._channels[number] = weakref.ref(channel)
        return number

    def request(self, code: int, purpose: str, patience: float | None) -> Answer | None:
        """With a `patience`, in seconds, it returns None if the request is not going to be handled."""
        if patience is not None and not (self._is_on_training_thread() and (self.schedule.due or self.network.current)):
            return None
        self._arrive(purpose)
        while not (self.schedule.due and self._replay(code, purpose)):
            outcome = self._round((code, -code, 0, 0, 0), 0, purpose, patience)
            if outcome is None:
                return None
            highest, lowest, *_ = outcome[0]
            result = self._handle_chosen(highest)
            if highest >> DETAIL_BITS == code >> DETAIL_BITS:
                if self.schedule.is_past_plan:
                    log.debug("Rank %d asks for %s, beyond the plan.", self.network.rank, purpose)
                return Answer(result, highest == -lowest)
        return Answer(None, False)

    def rendezvous(self, label: str, signal: int = 0, detail: str = "") -> int:
        """Waits until all ranks have come with this label, handling requests meanwhile. Returns the highest signal.

        `detail` is the end of the label, if that changes as the run goes on. Plans are kept by the label without it.
        """
        return self.meet(label, signal=signal, detail=detail)[0]

    def meet(self, label: str, **options: Any) -> tuple[int, list[int]]:
        """A rendezvous that also returns the union of masks. For the options see `try_meet`."""
        outcome = self.try_meet(label, None, **options)
        assert outcome is not None
        return outcome

    def try_meet(
        self,
        label: str,
        patience: float | None,
        signal: int = 0,
        detail: str = "",
        masks: Masks | None = None,
        entering: int | None = None,
        leaving: int | None = None,
        is_head: bool = False,
    ) -> tuple[int, list[int]] | None:
        """With a `patience` it returns None if it was withdrawn. A channel may be entering or leaving backward.

        For `is_head` see Note [Replay].
        """
        if self.network.size == 1 and not is_tracing():
            return signal, [] if masks is None else masks.read()
        place = label + detail
        self._arrive(place)
        if not in_backward():
            self._trainer = self._trainer[0], threading.get_ident()
        tag, carried = zlib.crc32(place.encode()), masks if masks and sum(masks.widths) <= _MASK_BITS else None
        while True:
            if self.schedule.due:
                self._replay(0, place)
            own = pack_masks(carried.read(), carried.widths) if carried else 0
            outcome = self._round((0, 0, tag, -tag, signal), own, place, patience)
            if outcome is None:
                return None
            (request, _, highest, lowest, highest_signal), bits = outcome
            if not request:
                break
            self._handle_chosen(request)
        if highest != -lowest:
            self.start_afresh("the ranks are out of step")
            raise RanksDiverged(_describe_divergence(self.all_gather_object(place)))
        if entering is not None:
            self._in_backward |= {entering}
        elif leaving is not None:
            self._in_backward -= {leaving}
        self.schedule.note_rendezvous(label, self._in_backward, is_head)
        if not self.schedule.due:
            self._serving = []
        if masks is None:
            return highest_signal, []
        return highest_signal, unpack_masks(bits, masks.widths) if carried else self.union(masks.read(), masks.widths)

    def recover(self) -> bool:
        """After a failure, whether all ranks have come together again."""
        if self.network.failure is not None:
            self.start_afresh("a rank has failed")
        return self.network.recover()

    def finish_plan(self) -> None:
        """Before this rank fails: issues what is due, as the other ranks do before they hear of it.

        On NCCL they would otherwise compute with transfers that never happen, and nothing could be saved.
        """
        network = self.network
        if network.cause is None and not (network.mid_collective or network.is_on_gloo):
            with contextlib.suppress(Exception):
                self._replay(0, "a failure")
        self._serving = []  # no request is served after a failure, and the models may be deleted

    def start_afresh(self, reason: str) -> None:
        """Drops all plans. Either all ranks are known to be together, or none can go on without the others."""
        self.schedule.forget(reason)
        self.peers.start_afresh()
        self._in_backward = frozenset()
        self._serving = []

    def maximum(self, values: Tensor) -> Tensor:
        """Over all ranks, which must be known to be together."""
        return self._spread(values, torch.maximum)

    def union(self, masks: list[int], widths: list[int]) -> list[int]:
        """The bitwise or, over all ranks, of masks of so many bits. The ranks must be known to be together."""
        if self.network.size == 1 or not any(widths):
            return masks
        data = bytearray(pack_masks(masks, widths).to_bytes(-(-sum(widths) // 8), "little"))
        with waiting("ranks", "the exchange of masks"):
            self._spread(torch.frombuffer(data, dtype=torch.uint8), torch.bitwise_or)
        return unpack_masks(int.from_bytes(data, "little"), widths)

    def _spread(self, values: Tensor, combine: Callable[..., Any]) -> Tensor:
        if self.network.size == 1:
            return values
        group = self.group
        try:
            return spread(group, values, combine)
        except RankFailure:
            raise
        except RuntimeError as error:
            raise self.network.explain(error) from error

    def all_gather_object(self, value: T) -> list[T]:
        """Only for ranks known to be together."""
        values: list[Any] = [value] * self.network.size
        if self.network.size > 1:
            group = self.group
            try:
                with torch.inference_mode(False):
                    dist.all_gather_object(values, value, group)
            except RuntimeError as error:
                raise self.network.explain(error) from error
        return values

    def _arrive(self, purpose: str) -> None:
        """Takes note of what has happened since this rank last came here."""
        if is_tracing():
            raise RuntimeError(
                f"A trace cannot record how the ranks come together for {purpose}. Trace a copy.deepcopy of the model, "
                "or enter `with lightning_shard.gathered(model):` on all ranks first."
            )
        if self.network.failure is not None and not self.recover():
            raise RankFailure(f"Not all ranks are left for {purpose}. {self.network.failure}")
        before = self._user_collectives
        self._user_collectives = self.network.user_collectives()
        if before != self._user_collectives:
            self._note_tail()

    def _note_tail(self) -> None:
        if self.schedule.last is not None:
            self._new_tails |= {self.schedule.last} - self.schedule.tails

    def _before_collective(self, group: dist.ProcessGroup) -> None:
        """While a plan is due. The other ranks may need its transfers before they can come to this collective."""
        network = self.network
        is_ours = network.mid_collective or not self._is_on_training_thread()
        if not is_ours and network.failure is None and network.user_groups.is_beyond_tensor_parallel(group):
            self._note_tail()
            with outside_transforms():
                self._replay(0, "a collective of the user's")
            self.schedule.last = None

    def _is_on_training_thread(self) -> bool:
        """Autograd's threads count. Any other thread, or a data loader's worker, must stay out of the rounds."""
        process, thread = self._trainer
        return os.getpid() == process and (threading.get_ident() == thread or in_backward())

    def _offers(self, number: int) -> dict[str, Callable[..., Offer]]:
        channel = self._channels[number]() if number in self._channels else None
        if channel is None or not channel.offers:
            raise Refused("That rank has deleted or released the model.")
        return channel.offers

    def _has_offers(self) -> bool:
        return any((channel := reference()) is not None and channel.offers for reference in self._channels.values())

    def _replay(self, own: int, purpose: str) -> bool:
        """Handles what is due, up to this rank's own request. Whether that was among it."""
        schedule, found = self.schedule, False
        while schedule.due and not found:
            found = schedule.due[0] >> DETAIL_BITS == own >> DETAIL_BITS
            self._handle(schedule.take(found))
        if not schedule.due:
            self._serving = []
        if own and not found:
            log.debug("Rank %d leaves the plan for %s.", self.network.rank, purpose)
        return found

    def _round(
        self, integers: tuple[int, ...], masks: int, purpose: str, patience: float | None
    ) -> tuple[tuple[int, ...], int] | None:
        """The maximum of the integers and the union of the masks. None if this rank has withdrawn its request."""
        while True:
            # The collector may free a deleted model on one rank long before another, so the ranks tell each other.
            self._serving = [reference() for reference in self._channels.values()]
            flags = _HAS_NEW_TAILS * bool(self._new_tails) | _LOST_A_MODEL * (None in self._serving)
            with waiting("ranks", purpose):
                message = self._exchange(
                    integers, (masks << WANTED_BITS | self.schedule.wanted), flags, purpose, patience
                )
            if message is None:
                self._serving = []
                return None
            bits, flags = divmod(int.from_bytes(message[INTEGERS.size :], "little"), 1 << _FLAG_BITS)
            if not flags & _WITHDRAWN:
                break
        self.schedule.note_round(bits & (1 << WANTED_BITS) - 1)
        if flags & _HAS_NEW_TAILS:
            self.schedule.add_tails(set().union(*self.all_gather_object(self._new_tails)))
            self._new_tails = set()
        if flags & _LOST_A_MODEL:
            self.schedule.forget("a sharded model has been deleted")
            held = zip(self._channels.items(), self._serving, strict=True)
            self._channels = {number: reference for (number, reference), channel in held if channel is not None}
        return INTEGERS.unpack_from(message), bits >> WANTED_BITS

    def _exchange(
        self, integers: tuple[int, ...], bits: int, flags: int, purpose: str, patience: float | None
    ) -> bytearray | None:
        """Enters the next round, once the last has ended. Returns all ranks' messages combined."""
        peers, group = self.peers, self.group
        if (left := peers.left_round) is not None and patience is not None and not peers.await_left_round(patience):
            return None
        self._watchdog.waiting_for = purpose
        try:
            if left is not None:
                left.result()
                peers.left_round = None
            bits = bits << _FLAG_BITS | flags | _WITHDRAWN * peers.enter_round()
            message = bytearray(INTEGERS.pack(*integers) + bits.to_bytes(MESSAGE_BYTES - INTEGERS.size, "little"))
            exchange = partial(exchange_messages, group, message)
            return exchange() if patience is None else peers.unless_withdrawn(exchange, patience)
        except RankFailure:
            raise
        except RuntimeError as error:
            # A rank whose program has ended closes its connections, but still serves its shards.
            if patience is not None and self.peers.has_a_rank_ended():
                return None
            raise self.network.explain(error) from error
        finally:
            self._watchdog.waiting_for = None

    def _handle_chosen(self, code: int) -> Any:
        number, kind, _ = decode(code)
        replayable = kind in REPLAYABLE and self._channel(number).replay
        if kind is Request.RELEASE_GRADIENTS:
            self.schedule.note_pause()
        else:
            self.schedule.note_request(code, replayable)
        try:
            return self._handle(code)
        finally:
            if not self.schedule.due:
                self._serving = []

    def _handle(self, code: int) -> Any:
        number, kind, index = decode(code)
        channel = self._channel(number)
        self.network.mid_collective = True
        try:
            channel.streams.order()  # a request may be handled inside any call, on any stream: see Note [Model streams]
            result = channel.handlers[kind](index)
            channel.streams.order()
        except (RanksDiverged, RankFailure):
            self.network.mid_collective = False
            raise
        self.network.mid_collective = False
        return result

    def _channel(self, number: int) -> Channel:
        channel = self._channels[number]() if number in self._channels else None
        if channel is None:
            raise RanksDiverged("Another rank still uses a sharded model that this rank has deleted or released.")
        return channel


def _describe_divergence(labels: list[str]) -> str:
    first_at = {label: labels.index(label) for label in labels}
    where = "; ".join(f"rank {rank} is at {label}" for label, rank in first_at.items())
    return (
        f"The ranks are out of step: {where}. Every rank must run the same number of training batches, backward "
        "passes and optimizer steps (for uneven data use drop_last or limit_train_batches), and must make calls such "
        "as save_checkpoint, full_state_dict and gathered together, never on rank 0 alone."
    )


_shared: Control | None = None


def connect(timeout: timedelta | None = None) -> Control:
    """The process's one `Control`, made or mended as needed. Collective over the default process group, if any."""
    global _shared
    if _shared is None or not _shared.network.current:
        _shared = Control(timeout)
    elif _shared.network.size > 1:
        network = _shared.network
        needs: list[Any] = [None] * network.size
        dist.all_gather_object(needs, network.failure is not None or timeout not in (None, network.timeout))
        if any(needs):
            network.timeout = timeout or network.timeout
            _shared.start_afresh("the ranks have connected anew")
            network.reconnect()
    return _shared
