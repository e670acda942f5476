"""Real launchers start `launched_fit.py`, whose result must equal one process's on the whole batch."""

import os
import sys
import time
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.run import main as torchrun

from tests import ranks
from tests.plugin import launched_fit
from tests.training import Module, batches, loader, strategy, trainer


def saved_by_ranks(folder):
    return [torch.load(path) for path in sorted(folder.glob("rank*.pt"))]


def launch(folder, *arguments):
    """Runs the script in a new interpreter."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command, log = [sys.executable, launched_fit.__file__, *arguments], folder / "log.txt"
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        assert process.wait(timeout=240) == 0, log.read_text()
    finally:
        if process.is_running():
            for member in [*process.children(recursive=True), process]:
                member.kill()


def one_process_weights(world):
    torch.manual_seed(0)
    model = launched_fit.Regression()
    optimizer = model.configure_optimizers()
    for batch in launched_fit.ROWS.split(launched_fit.BATCH_SIZE * world):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
def test_lightning_starts_the_other_ranks_by_itself(tmp_path):
    launch(tmp_path, "1")
    results = saved_by_ranks(tmp_path)
    assert [result["node"] for result in results] == [0, 0]
    for result in results:
        torch.testing.assert_close(result["weights"], one_process_weights(2), rtol=1e-5, atol=1e-6)


def torchrun_agent(folder, port):
    """It forks its ranks, which saves importing torch in six more interpreters."""
    os.chdir(folder)
    node = [f"--node-rank={os.environ['RANK']}", "--nnodes=2", "--nproc-per-node=2"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun([*node, *address, "--start-method=fork", "--run-path", launched_fit.__file__, "2"])


def test_two_torchrun_agents_shard_inside_each_node(tmp_path):
    ranks.run(2, torchrun_agent, tmp_path, ranks.free_port(), backend=None)
    results = saved_by_ranks(tmp_path)
    assert [result["node"] for result in results] == [0, 0, 1, 1]
    for result in results:
        torch.testing.assert_close(result["weights"], one_process_weights(4), rtol=1e-5, atol=1e-6)
    # A node's two ranks hold every element once, and the other node holds the same pieces.
    elements = sum(weight.numel() for weight in results[0]["weights"].values())
    pieces = [result["main_grad"] for result in results]
    assert len(pieces[0]) + len(pieces[1]) == elements and len(pieces[0]) and len(pieces[1])
    assert torch.equal(pieces[0], pieces[2]) and torch.equal(pieces[1], pieces[3])


def attempt(late):
    time.sleep(int(os.environ["RANK"]) == late)
    os.environ["TORCHELASTIC_RUN_ID"], os.environ["GROUP_RANK"] = "run", "0"
    with mock.patch.object(dist, "get_world_size", lambda: 2):
        fit = trainer(strategy(2, timeout=timedelta(seconds=20)))
    fit.fit(Module(), loader(batches(2, int(os.environ["RANK"]))))
    return fit.global_step


@pytest.mark.slow
def test_restarted_ranks_read_no_address_of_the_last_attempt():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(agent.port)}
    for late in (None, 0, 1):
        assert ranks.run(2, attempt, late, backend=None, env=environment) == [2, 2]
