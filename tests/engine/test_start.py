"""The engine's groups start wherever DDP's do: on nodes whose names resolve to loopback, and on many ranks."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from lightning_shard import RankFailure, full_state_dict, shard_optimizer
from lightning_shard.engine.comm import groups, interface
from lightning_shard.engine.comm.control import connect
from lightning_shard.engine.comm.store import poll
from lightning_shard.engine.engine import engine_of
from lightning_shard.plugin.checkpoint_io import gather_on_rank_zero, open_background_writer
from tests import nccl_like, ranks
from tests.training import FP32, Net, batch, loss_of, one_process, sgd

NEW_NETWORK_AND_HOST_NAME = 0x40000000 | 0x04000000
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples, and here only inside the test's own namespaces


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


def can_make_nodes():
    command = ["unshare", "--net", "--uts", "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    return all(map(shutil.which, ("unshare", "ip"))) and not subprocess.run(command, capture_output=True).returncode


def become_a_node(rank):
    """Each rank gets a network of its own, with a cable to the other's, and a name that resolves to loopback."""
    own = os.readlink("/proc/thread-self/ns/net")
    assert not ctypes.CDLL(None).unshare(NEW_NETWORK_AND_HOST_NAME)
    assert os.readlink("/proc/thread-self/ns/net") != own
    socket.sethostname("localhost")
    if rank:
        Path("pid.part").write_text(str(os.getpid()))
        os.rename("pid.part", "pid")
        assert poll(lambda: "cable1" in dict(socket.if_nameindex()).values(), 30)
    else:
        assert poll(Path("pid").exists, 30)
        ip(f"link add name cable0 type veth peer name cable1 netns {Path('pid').read_text()}")
    for command in ("link set lo up", f"addr add {ADDRESSES[rank]}/24 dev cable{rank}", f"link set cable{rank} up"):
        ip(command)
    Path(f"up{rank}").touch()
    assert poll(Path(f"up{1 - rank}").exists, 30)
    del os.environ[interface.VARIABLE]
    os.environ.update(NCCL_SOCKET_IFNAME=f"cable{rank}", MASTER_ADDR=ADDRESSES[0] if rank else "localhost")
    nccl_like.install()
    dist.init_process_group(nccl_like.NAME, timeout=timedelta(seconds=30))


def _on_two_nodes():
    rank = int(os.environ["RANK"])
    become_a_node(rank)
    model = Net(depth=1)
    optimizer = shard_optimizer(model, sgd(model.parameters()))
    loss_of(model, batch(rank, 0)).backward()
    optimizer.step()
    assert_close(full_state_dict(model), one_process(Net(depth=1), sgd, 2, 1), **FP32)
    dist.barrier(open_background_writer(None)[1])
    assert interface.VARIABLE not in os.environ

    os.environ[interface.VARIABLE] = "lo"  # which is what gloo would have chosen
    with pytest.raises(RuntimeError, match=r"tried the interface lo\. On each node, set GLOO_SOCKET_IFNAME"):
        open_background_writer(timedelta(seconds=1))


@pytest.mark.slow
def test_nodes_whose_names_resolve_to_loopback_find_each_other():
    if not can_make_nodes():
        pytest.skip("network namespaces with a veth pair cannot be made here: that needs root, `unshare` and `ip`")
    ranks.run(2, _on_two_nodes, backend=None, limit=90)


def _with_no_backend_named():
    dist.init_process_group(timeout=timedelta(hours=3))
    model = Net(depth=1)
    shard_optimizer(model, sgd(model.parameters()))
    network = engine_of(model).mesh.network
    made = [network.host_group, *(each.reference() for each in network.communicators)]
    assert [group._get_backend(torch.device("cpu")).options._timeout for group in made] == [timedelta(hours=3)] * 2
    assert network.is_on_gloo


def test_shard_optimizer_inherits_the_timeout_and_needs_no_name_for_the_backend():
    ranks.run(2, _with_no_backend_named, backend=None, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("name", ["nccl", "cpu:gloo,cuda:nccl", "cuda:nccl", "gloo"])
def test_the_backend_for_cuda_however_it_is_named(name):
    with mock.patch.object(dist, "get_backend_config", return_value=str(dist.distributed_c10d.BackendConfig(name))):
        assert groups.backend_for("cuda") == name[-4:]


def connections():
    return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp"))


def _sparsely_connected():
    mock.patch.object(groups, "FULL_MESH_RANKS", 2).start()
    rank, size, before = dist.get_rank(), dist.get_world_size(), connections()
    control = connect(timedelta(seconds=60))
    control.rendezvous("a test")
    assert control.all_gather_object(rank) == list(range(size))
    assert gather_on_rank_zero(control, rank) == list(range(size * (not rank)))
    dist.broadcast(torch.ones(1), size - 2, control.group)
    opened = connections() - before
    dist.barrier()
    with contextlib.nullcontext() if rank == 4 else pytest.raises(RankFailure, match="the real cause"):
        control.network.fail("the real cause") if rank == 4 else control.rendezvous("a test")
    assert control.network.recover(60) and control.all_gather_object(rank) == list(range(size))
    return opened


def test_a_large_host_group_connects_only_the_pairs_that_it_uses():
    # Of six ranks, those that are three apart need no connection, unless one is rank 0.
    assert ranks.run(6, _sparsely_connected, fresh=True) == [5, 4, 4, 5, 4, 4]
