"""The tests of Lightning's private parts, and those of the Trainer that depend on which namespace a class is from.

Any other can be run for `pytorch_lightning` by importing it here.
"""

# ruff: noqa: F401, F403
import pytest
import pytorch_lightning

from tests.standalone import training
from tests.standalone.checkpoint import test_trainer as checkpoints
from tests.standalone.plugin import test_life_cycle as life_cycle
from tests.standalone.plugin import test_signals as signals
from tests.standalone.plugin.test_averaging import test_as_a_callback_it_does_what_lightning_does_under_ddp
from tests.standalone.plugin.test_callbacks import test_lr_find_leaves_no_trace, test_swa_averages_the_masters
from tests.standalone.plugin.test_life_cycle import test_all_entry_points_in_one_process
from tests.standalone.plugin.test_lightning_cli import (
    cli,
    test_a_printed_config_keeps_every_argument,
    test_fit_trains_as_python_would_and_its_saved_config_runs_again,
    test_flags_take_a_registered_name_or_a_class_and_its_arguments,
)
from tests.standalone.plugin.test_lightning_private import *
from tests.standalone.plugin.test_precision import test_every_precision_with_every_name, test_plugins

pytestmark = pytest.mark.slow


def test_these_tests_use_the_other_namespace():
    assert issubclass(training.Module, pytorch_lightning.LightningModule)
    assert isinstance(training.strategy(2), pytorch_lightning.strategies.DDPStrategy)


def test_the_parent_of_spawned_ranks_gets_the_masters():
    life_cycle.test_the_parent_of_forked_or_spawned_ranks_gets_the_masters("spawn", [3])


def test_sigterm_stops_all_ranks():
    signals.test_sigterm_on_one_rank_stops_all_after_the_batch("full")


def test_checkpoints_are_saved_in_the_background():
    checkpoints.test_versioned_names_links_and_weights_only("background")
