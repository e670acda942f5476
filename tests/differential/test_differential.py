"""Random models, settings and actions, against one process. `make fuzz` runs many more seeds."""

import itertools

import pytest

from tests import ranks
from tests.differential.check import check, compare
from tests.differential.loop import GRADIENT_EDITS
from tests.differential.models import Architecture, Layer, Model
from tests.differential.scenarios import Action, Scenario
from tests.differential.sharded import play
from tests.marks import slow_except

# In 1204, a hook is added after forward to a weight that one rank has not used. In 2304, a function of a gradient that
# no rank has is assigned under `no_sync`.
SEEDS = [*range(40), 1204, 2304]


@pytest.mark.parametrize("seed", slow_except([*range(10), 26, 1204, 2304], SEEDS))
def test_a_random_scenario_equals_one_process(seed):
    check(seed)


@pytest.mark.parametrize("seed", slow_except([*range(104, 108), 1159], [*range(104, 112), 1159]))
def test_a_random_scenario_on_the_simulated_device(seed):
    """In the last, a bucket is filled on one stream, and sent before a collective of the user's on another."""
    check(seed, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_replicas_count_an_edited_gradient_once_when_its_neighbour_is_assigned(stage):
    """The assignment has the bucket summed again. Random scenarios seldom bring the two together."""
    architecture = Architecture(4, (Layer("linear", "always", 1, None, None),), False, False)
    names = [name for name, _ in Model(architecture, 0).named_parameters()]
    actions = []
    for batch, (how, clips) in enumerate(itertools.product(GRADIENT_EDITS, [False, True])):
        actions += [
            Action("backward", {"batch": batch}),
            Action("edit_gradient", {"name": "stem.weight", "how": how}),
            Action("assign_gradient", {"name": "stem.bias", "by_rank": False}),
            *[Action("clip_by_norm", {"limit": 0.1, "norm_type": 2.0})] * clips,
            Action("step", {"closure": False}),
            Action("zero_grad", {"how": "optimizer"}),
            Action("read_state", {}),
        ]
    settings = {"stage": stage, "shard_size": 1}
    scenario = Scenario(0, 2, architecture, [], "SGD with momentum", [{"params": names}], settings, actions, False)
    compare(scenario, ranks.run(2, play, scenario))
