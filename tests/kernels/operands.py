"""Inputs for the kernel tests."""

import torch

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]
# A whole aligned block with a tail; then, at odd addresses, nothing, one element, less than a block and more than one.
SIZES = [2051, 0, 1, 37, 300, 4100]
GUARD = 77.0


class Pieces(list):
    """Pieces of one buffer, with guard elements between them that show a write out of bounds."""

    def __init__(self, device, dtype=torch.float32, sizes=SIZES, fill=torch.randn):
        self.buffer = torch.full((sum(sizes) + 2 * len(sizes),), GUARD, dtype=dtype, device=device)
        parts = self.buffer.split([length for size in sizes for length in (size, 2)])
        self.guards = parts[1::2]
        super().__init__(piece.copy_(fill(len(piece))) for piece in parts[::2])

    def intact(self):
        return all(bool((guard == GUARD).all()) for guard in self.guards)


def rounded(masters, dtype):
    weights = Pieces(masters.buffer.device, dtype, [len(master) for master in masters])
    for weight, master in zip(weights, masters, strict=True):
        weight.copy_(master)
    return weights


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def integers(*shape, dtype, device, limit=3):
    return torch.randint(-limit, limit + 1, shape).to(device, dtype)


def assert_same(got, expected):
    torch.testing.assert_close(exact(got), exact(expected), rtol=0, atol=0, equal_nan=True)
