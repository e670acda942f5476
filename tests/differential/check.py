"""Compares what the ranks saw in a scenario with what the reference sees."""

import copy
from functools import partial

import torch
from torch.testing import assert_close

from tests import ranks
from tests.differential.reference import ByRank, Reference
from tests.differential.scenarios import draw
from tests.differential.sharded import play

# Up to six steps in fp32, whose sums run in another order. A wrong gradient moves a weight by 1e-4 or more.
TOLERANCE = {"rtol": 2e-5, "atol": 2e-6}


def check(seed, device="cpu"):
    """Raises an AssertionError that describes the scenario and its first difference, or the device's faults.

    "cuda" is the simulated device. The reference stays on the CPU.
    """
    scenario = draw(seed)
    run = ranks.run if device == "cpu" else partial(ranks.run_simulated, env=nan_check(scenario))
    try:
        compare(scenario, run(scenario.world, play, scenario, device, limit=60))
    except AssertionError as error:
        again = f'make fuzz START={seed} SEEDS=1 ARGS="--device {device}"'
        raise AssertionError(f"{scenario}\n\n{error}\n\nTo run it again: {again}") from None


def nan_check(scenario):
    """NCCL's, for half of the scenarios in which no gradient is meant to overflow."""
    overflows = any("infinite" in action.arguments for action in scenario.actions)
    return {"TORCH_NCCL_NAN_CHECK": "1"} if scenario.seed % 4 < 2 and not overflows else {}


def compare(scenario, seen_by_ranks):
    reference = Reference(scenario)
    # A fused layer does not round its weight gradient to the half dtype, as autograd does in the reference.
    is_unfused = scenario.settings.get("fuse_grad_accumulation") is False
    # With reentrant checkpointing a shared weight gets several gradients in a pass. Autograd adds those in the half
    # dtype, as it does without checkpointing, but the reference takes each away at once.
    layers = scenario.architecture.layers
    comes_in_parts = any(layer.checkpoint == "reentrant" for layer in layers) and (
        scenario.late or any(layer.calls > 1 or layer.tied_to is not None for layer in layers)
    )
    rounds_alike = scenario.half is None or (is_unfused and not comes_in_parts)
    for index, action in enumerate(scenario.actions):
        stepping_half = action.name == "step" and scenario.half is not None
        before = copy.deepcopy(reference.masters()) if stepping_half else {}
        expected = reference.take(action)
        for rank, seen in enumerate(seen_by_ranks):
            if index not in seen:
                continue
            theirs = dict(leaves(seen[index]))
            ours = dict(leaves(expected[rank] if isinstance(expected, ByRank) else expected))
            where = f"action {index}, {action}, on rank {rank}"
            assert theirs.keys() == ours.keys(), f"{where}: only one side has {theirs.keys() ^ ours.keys()}"
            slack = {} if rounds_alike else rounding_slack(action, ours, before, scenario.half)
            for key, value in ours.items():
                tolerance = {**TOLERANCE, "atol": TOLERANCE["atol"] + slack.get(key, 0.0)}
                at = " ".join(map(str, (where, *key)))
                assert_close(theirs[key], value, **tolerance, msg=lambda text, at=at: f"{at}: {text}")
        if stepping_half:
            # A master that differs in its last bit may round to another half weight, and the runs would drift apart.
            reference.load_masters(seen_by_ranks[0][index]["weights"])


def leaves(value, path=()):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))
    elif value is not None:
        yield path, value


def rounding_slack(action, expected, before, half):
    """A few roundings of the largest term, for values that gradients go into. Losses and other weights get none."""
    if action.name == "step":
        sizes = {key: value - before[key[1]] for key, value in expected.items() if key[0] == "weights"}
    elif action.name in ("read_state", "read_optimizers"):
        sizes = {key: value for key, value in expected.items() if key[0] == "optimizer" and key[-1] != "step"}
    else:
        sizes = expected if action.name in ("read_gradient", "clip_by_norm") else {}
    largest = max((float(size.abs().max()) for size in sizes.values()), default=0.0)
    return dict.fromkeys(sizes, 4 * torch.finfo(half).eps * largest)
