"""A thread on each rank that answers other ranks' questions, whatever its training thread is doing.

It is asked only when a rank cannot go on by the usual way: see Note [Withdrawal] and Note [Fetching]. It listens on a
socket of its own rather than on a process group, because ranks read weights after `destroy_process_group` too, and
because a pair of ranks is then connected only if it has something to ask. A question is a line of JSON with the run's
secret. An answer is a line of JSON, which may be followed by a tensor's bytes.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LONGEST_QUESTION = 2**20
_SECONDS_TO_ASK = 5.0  # a connection that stays silent is dropped, so that it holds up no other
_SECONDS_TO_CATCH_UP = 600.0


class Offer(NamedTuple):
    """Values that another rank may fetch."""

    version: Callable[[], int]
    values: Callable[[], Tensor]  # a copy on the host


class Refused(RuntimeError):
    """The other rank has answered, but not with what was asked for."""


class Server:
    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self.addresses: Sequence[tuple[str, int]] = ()  # of all ranks
        self.secret = ""
        weakref.finalize(self, _close, self._listener, os.getpid()).atexit = False

    def start(self, answer: Callable[[dict[str, Any]], Any]) -> None:
        """`answer` is a bound method. The thread does not keep its object alive, and ends with this one."""
        arguments = self._listener, self.secret, weakref.WeakMethod(answer)
        threading.Thread(target=_serve, args=arguments, name="lightning_shard server", daemon=True).start()

    def ask(self, rank: int, seconds: float | None, **question: Any) -> Any:
        """Raises `OSError` if the rank is gone, or has not answered in time."""
        with socket.create_connection(self.addresses[rank], seconds) as connection, connection.makefile("rb") as stream:
            connection.sendall(json.dumps({**question, "secret": self.secret}).encode() + b"\n")
            if not (line := stream.readline()):
                raise ConnectionError(f"Rank {rank} has closed the connection.")
            answer = json.loads(line)
            if "refused" in answer:
                raise Refused(answer["refused"])
            if "dtype" not in answer:
                return answer["value"]
            data = torch.empty(answer["bytes"], dtype=torch.uint8, device="cpu")
            if stream.readinto(memoryview(data.numpy())) != len(data):  # type: ignore[arg-type]
                raise ConnectionError(f"Rank {rank} has closed the connection.")
            return data.view(getattr(torch, answer["dtype"]))


def offered(offer: Offer, version: int) -> Tensor:
    """The values on the host, as they are at this version."""
    deadline = time.monotonic() + _SECONDS_TO_CATCH_UP
    while offer.version() < version and time.monotonic() < deadline:
        time.sleep(0.001)
    values = offer.values()
    if offer.version() != version or version % 2:
        raise Refused("They changed meanwhile. Another thread or process must read them between two steps.")
    return values


@contextlib.contextmanager
def on_own_stream(device: torch.device, ready: torch.Event) -> Iterator[None]:
    """For the server. The model's stream may be held up by a collective that waits for the very rank that asks."""
    torch.accelerator.set_device_index(device.index)
    with torch.Stream(device) as stream:
        stream.wait_event(ready)
        yield


def _serve(listener: socket.socket, secret: str, answer: weakref.WeakMethod[Any]) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection, contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            connection.settimeout(_SECONDS_TO_ASK)
            with connection.makefile("rb") as stream:
                question = json.loads(stream.readline(_LONGEST_QUESTION))
            if hmac.compare_digest(question["secret"], secret):
                connection.settimeout(_SECONDS_TO_CATCH_UP)
                _reply(connection, answer(), question)


def _reply(connection: socket.socket, answer: Any, question: dict[str, Any]) -> None:
    data = None
    try:
        value = answer(question)
        reply = {"value": value}
        if isinstance(value, Tensor):
            data = value.view(torch.uint8).numpy()
            reply = {"dtype": str(value.dtype).removeprefix("torch."), "bytes": len(data)}
    except Exception as error:  # it goes to the rank that asked, which raises it
        reply = {"refused": str(error)}
    connection.sendall(json.dumps(reply).encode() + b"\n")
    if data is not None:
        connection.sendall(data)  # type: ignore[arg-type]


def _close(listener: socket.socket, owner: int) -> None:
    if os.getpid() == owner:  # a forked process shares the socket
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)  # which ends the thread's wait
    listener.close()
