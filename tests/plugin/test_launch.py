"""Real launchers start `launched_fit.py`, whose result must equal one process's on the whole batch."""

import os
import sys

import psutil
import pytest
import torch

from tests.plugin import launched_fit
from tests.ranks import free_port


@pytest.fixture
def launch(tmp_path):
    """Runs commands side by side, and returns what each rank of the job saved."""
    processes = []
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def run(*commands):
        log = tmp_path / "log.txt"
        with log.open("w") as output:
            for command in commands:
                arguments = [sys.executable, *map(str, command)]
                processes.append(psutil.Popen(arguments, cwd=tmp_path, env=environment, stdout=output, stderr=output))
        for process in processes:
            assert process.wait(timeout=240) == 0, log.read_text()
        return [torch.load(path) for path in sorted(tmp_path.glob("rank*.pt"))]

    yield run
    for process in processes:
        if process.poll() is None:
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


def test_lightning_starts_the_other_ranks_by_itself(launch):
    results = launch([launched_fit.__file__, 1])
    assert [result["node"] for result in results] == [0, 0]
    for result in results:
        torch.testing.assert_close(result["weights"], one_process_weights(2), rtol=1e-5, atol=1e-6)


def test_two_torchrun_agents_shard_inside_each_node(launch):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    results = launch(*([*torchrun, *address, f"--node-rank={node}", launched_fit.__file__, 2] for node in (0, 1)))
    assert [result["node"] for result in results] == [0, 0, 1, 1]
    for result in results:
        torch.testing.assert_close(result["weights"], one_process_weights(4), rtol=1e-5, atol=1e-6)
    # A node's two ranks hold every element once, and the other node holds the same pieces.
    elements = sum(weight.numel() for weight in results[0]["weights"].values())
    pieces = [result["main_grad"] for result in results]
    assert len(pieces[0]) + len(pieces[1]) == elements and len(pieces[0]) and len(pieces[1])
    assert torch.equal(pieces[0], pieces[2]) and torch.equal(pieces[1], pieces[3])
