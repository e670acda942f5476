"""Each test takes one wait out of the package. The weights still come out right, and the checker must object."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch

from lightning_shard.engine.comm import collectives, model_streams, streams
from lightning_shard.kernels import host
from tests import ranks
from tests.accelerator.support import assert_equal_weights, net_with_two_streams, reference, train
from tests.simulated_device.checker import checker
from tests.training import Net, adamw


def without(owner, method):
    return mock.patch.object(owner, method, lambda self: None)


def without_wait_for(collective):
    """Its transfers still finish, but hold up no stream."""
    stock = getattr(collectives, collective)

    def start(*args, **kwargs):
        transfer = stock(*args, **kwargs)
        transfer.works = ()
        return transfer

    return mock.patch.object(collectives, collective, start)


def without_wait_for_the_models_stream():
    @contextlib.contextmanager
    def beside(lane, device):
        with torch.Stream(device) as stream:
            yield stream

    return mock.patch.object(streams, "beside", beside)


def without_wait_for_the_flag():
    return mock.patch.object(host.Flag, "read", lambda self: bool(self._copy))


def without_order_between_streams():
    return mock.patch.multiple(model_streams.ModelStreams, order=lambda self: None, end_pass=lambda self: None)


OFFLOAD = {"stage": 2, "offload": True}
MUTANTS = {
    "for a unit": (partial(without_wait_for, "_all_gather_coalesced"), {"stage": 3}),
    "for new weights": (partial(without_wait_for, "all_gather"), {"stage": 2}),
    "for a sum": (partial(without_wait_for, "reduce_scatter"), {"stage": 2}),
    "for the replicas": (partial(without_wait_for, "all_reduce"), {"stage": 2, "shard_size": 1}),
    "of a stream for a copy": (partial(without, streams.Copy, "wait"), OFFLOAD),
    "of the host for a copy": (partial(without, streams.Copy, "synchronize"), OFFLOAD),
    "of a copy for its source": (without_wait_for_the_models_stream, OFFLOAD),
    "for the skip flag": (without_wait_for_the_flag, {"stage": 1}),
    "for a second stream": (without_order_between_streams, {"stage": 3, "make_model": net_with_two_streams}),
}


def faults_of(name):
    mutate, options = MUTANTS[name]
    expected = reference(options.get("make_model", Net), adamw)
    with mutate():
        weights = train(make_optimizer=adamw, **options)
    assert_equal_weights(weights, expected)
    return checker.take_faults()


@pytest.mark.parametrize("wait", MUTANTS)
def test_a_missing_wait_is_caught(wait):
    for faults in ranks.run_simulated(2, faults_of, wait):
        assert faults and all("races with" in fault for fault in faults)
