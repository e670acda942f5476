"""What a rank may ask of the others, and how a request becomes one integer. See Note [Rounds]."""

from __future__ import annotations

import math
import zlib
from enum import IntEnum, auto
from functools import lru_cache

_INDEX_BITS = 24
CHANNEL_BITS = 16
DETAIL_BITS = 18


class Request(IntEnum):
    """Higher is handled first. Work that comes earlier in a step ranks higher, so that a rank behind catches up."""

    EDIT = auto()
    FINISH_GRADIENTS = auto()
    RELEASE_GRADIENTS = auto()
    CATCH_UP = auto()
    WRITE = auto()
    SAVE_OPTIMIZER = auto()
    READ_GRADIENT = auto()
    READ_STATE = auto()
    GATHER_FOR_BACKWARD = auto()
    REDUCE = auto()
    READ_MASTERS = auto()
    GATHER_FOR_A_READ = auto()
    GATHER_FOR_FORWARD = auto()
    GATHER_AGAIN = auto()


_KINDS = {int(kind): kind for kind in Request}
# These need no handler: a rank only wants to know that all have come, or whether all have made the same.
POLLS = (Request.CATCH_UP, Request.EDIT, Request.WRITE, Request.SAVE_OPTIMIZER)
# Seconds for which a request waits for a rank that is only slow. They are more where going on alone costs much.
PATIENCE = (
    dict.fromkeys(Request, 2.0)
    | dict.fromkeys(POLLS, 60.0)
    | dict.fromkeys((Request.EDIT, Request.REDUCE, Request.FINISH_GRADIENTS), math.inf)
)
# Their handlers need no exchange of their own, and do no harm if no rank has asked.
REPLAYABLE = (Request.GATHER_FOR_FORWARD, Request.GATHER_FOR_BACKWARD, Request.REDUCE)
# Backward needs the model's last parts first. All else needs its first parts first, so there the index is inverted.
_INDEX_FLIP = dict.fromkeys(Request, 2**_INDEX_BITS - 1) | {Request.REDUCE: 0, Request.GATHER_FOR_BACKWARD: 0}


@lru_cache(maxsize=2**14)
def encode(channel: int, kind: Request, index: int, detail: str) -> int:
    """A request as one integer, which is higher the more urgent it is."""
    code = (kind << CHANNEL_BITS | channel) << _INDEX_BITS | index ^ _INDEX_FLIP[kind]
    return code << DETAIL_BITS | zlib.crc32(detail.encode()) % 2**DETAIL_BITS


@lru_cache(maxsize=2**14)
def decode(code: int) -> tuple[int, Request, int]:
    code, urgency = divmod(code >> DETAIL_BITS, 2**_INDEX_BITS)
    kind, channel = divmod(code, 2**CHANNEL_BITS)
    return channel, _KINDS[kind], urgency ^ _INDEX_FLIP[_KINDS[kind]]
