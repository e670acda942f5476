"""Features whose CUDA paths differ from their CPU paths, each against training in one process."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import Tensor, nn
from torch._dynamo import lookup_backend
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.gpu_checks import training
from benchmarks.gpu_checks.devices import compile_backend, is_real_gpu
from benchmarks.gpu_checks.report import Check, left_out
from benchmarks.gpu_checks.training import STEPS, Module, batches, compare, loader, reference, workload
from benchmarks.workload import GPT, Workload
from lightning_shard import full_state_dict, record_init

TENSOR_PARALLEL_RANKS = 4


def checkpoints(device: torch.device) -> Iterator[Check]:
    for name, dtype, saved_at, resumed_at, options in [
        ("Full", "bf16", 2, 3, {}),
        ("Full, with offload", "fp16", 3, 2, {"offload": True}),
        ("Sharded", "fp16", 2, 3, {"checkpoint_format": "sharded"}),
        ("Sharded, in the background", "bf16", 3, 1, {"checkpoint_format": "sharded", "save_in_background": True}),
    ]:
        name = f"{name}, {dtype}, saved at stage {saved_at} and resumed at stage {resumed_at}"
        yield name, partial(resume, device, dtype, saved_at, resumed_at, options)


def models(device: torch.device) -> Iterator[Check]:
    for stage in (2, 3):
        yield f"Meta initialisation, stage {stage}, bf16", partial(meta_initialisation, device, "bf16", stage)
    for stage, dtype in [(2, "bf16"), (3, "fp32")]:
        mode = "" if is_real_gpu(device) else " in eval mode"
        yield f"SyncBatchNorm{mode}, stage {stage}, {dtype}", partial(sync_batch_norm, device, dtype, stage)
    # cuDNN's RNNs take no bf16, and `flatten_parameters` does nothing for it.
    for dtype in ("fp32", "fp16"):
        for frozen in (False, True):
            for stage in (2, 3):
                name = f"{'Frozen' if frozen else 'Trained'} LSTM and GRU, stage {stage}, {dtype}"
                if device.type == "cuda" and not (is_real_gpu(device) and torch.backends.cudnn.is_available()):
                    yield name, left_out("there is no cuDNN here")
                else:
                    yield name, partial(recurrent, device, dtype, stage, frozen)
    for stage in (2, 3):
        for late in ("tower", "rank"):
            name = f"A tower on a second stream, with a late {late}, stage {stage}, bf16"
            yield name, partial(second_stream, device, "bf16", stage, late)


def tensor_parallelism(device: torch.device) -> Iterator[Check]:
    mesh = init_device_mesh(device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("shard", "tensor_parallel"))
    for stage, dtype in [(1, "fp32"), (2, "bf16"), (3, "bf16")]:
        yield f"Stage {stage}, {dtype}", partial(tensor_parallel, device, dtype, stage, mesh)


def compilation(device: torch.device) -> Iterator[Check]:
    backend = compile_backend(device)
    for stage in (2, 3):
        yield f"Backend {backend}, stage {stage}, bf16", partial(compiled, device, "bf16", stage, backend)
    for stage in (2, 3) if is_real_gpu(device) else ():
        yield f"Blocks as CUDA graphs, stage {stage}, bf16", partial(as_cuda_graphs, device, "bf16", stage)


def resume(device: torch.device, dtype: str, saved_at: int, resumed_at: int, options: dict[str, Any]) -> dict:
    """Half of the steps, a checkpoint, and the other half in a model that was built with other weights."""
    model, data = workload(device).build(), batches(device, dist.get_rank())
    expected, start = reference(model, device, dtype)
    # The ranks share a scratch working directory.
    folder = [tempfile.mkdtemp(dir=Path.cwd())]
    dist.broadcast_object_list(folder)
    saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(folder[0], filename="half")]}
    first = training.trainer(device, dtype, training.small_buckets(model, saved_at, **options), **saving)
    first.fit(Module(model), loader(data[: STEPS // 2]))
    path = Path(folder[0]) / "half.ckpt"
    if path.is_dir() != (options.get("checkpoint_format") == "sharded"):
        return {"error": "The checkpoint is not in the format that was asked for."}

    model = workload(device).build(seed=1)
    second = training.trainer(device, dtype, training.small_buckets(model, resumed_at), max_epochs=2)
    second.fit(Module(model), loader(data[STEPS // 2 :]), ckpt_path=path)
    return compare(full_state_dict(model), expected, start, dtype)


def meta_initialisation(device: torch.device, dtype: str, stage: int) -> dict:
    """The random values are not those of an ordinary build, so only their distribution is compared with it."""
    with record_init(), torch.device("meta"):
        model = GPT(workload(device))
    optimizer = training.shard(model, device, dtype, stage)
    initial, ordinary = full_state_dict(model), workload(device).build()
    unlike = [name for name, wanted in ordinary.state_dict().items() if not _distributed_alike(initial[name], wanted)]
    if unlike:
        return {"error": f"These do not start as in an ordinary build: {unlike}"}
    ordinary.load_state_dict(initial)
    expected, start = reference(ordinary, device, dtype)
    training.train(model, optimizer, batches(device, dist.get_rank()), dtype)
    return compare(full_state_dict(model), expected, start, dtype)


def _distributed_alike(one: Tensor, other: Tensor) -> bool:
    """Means and deviations agree to five standard errors, so constants must be equal."""
    margin = 5 * other.std() / other.numel() ** 0.5
    return bool((one.mean() - other.mean()).abs() <= 2**0.5 * margin and (one.std() - other.std()).abs() <= margin)


class _LanguageModel(nn.Module):
    """`layers` between an embedding and a head."""

    def __init__(self, size: Workload, *layers: nn.Module) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(size.width, size.vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens[:, 1:].flatten())


class _Normalised(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width, bias=False), nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.norm(self.linear(x).flatten(0, 1))).view(x.shape)


class _Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], width: int) -> None:
        super().__init__()
        self.rnn = kind(width, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        # On a GPU this moves the weights into a buffer of cuDNN's, and so out of their bucket.
        self.rnn.flatten_parameters()
        return self.rnn(x)[0]


class _Towers(nn.Module):
    """On a GPU one of the two runs on a stream of its own. Something is `late`, so that a missing wait shows.

    A late "tower" still uses weights and makes gradients when the main stream is done. A late "rank" holds up the
    all-gathers, so on the other ranks the tower is ready before its weights have arrived.
    """

    def __init__(self, width: int, late: str) -> None:
        super().__init__()
        self.main = nn.Linear(width, width)
        self.aside = nn.Linear(width, width)
        self.late = late

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return F.gelu(self.aside(x) + self.main(x))
        current = torch.cuda.current_stream()
        side = _side_stream(x.device)
        side.wait_stream(current)
        x.record_stream(side)
        with torch.cuda.stream(side):
            if self.late == "tower":
                _keep_busy(x)
            aside = self.aside(x)
            if self.late == "tower":
                aside.register_hook(_keep_busy)
        main = self.main(x)
        current.wait_stream(side)
        aside.record_stream(current)
        output = F.gelu(aside + main)
        if self.late == "rank" and dist.get_rank() == dist.get_world_size() - 1:
            _keep_busy(output)
            output.register_hook(_keep_busy)
        return output


_side_stream = cache(torch.cuda.Stream)


def _keep_busy(beside: Tensor) -> None:
    """Gives the current stream some milliseconds of work. The simulated device sees a missing wait without that."""
    if is_real_gpu(beside.device):
        square = beside.new_ones((8192, 8192), dtype=torch.float64)
        square @ square[:, :4096]


def sync_batch_norm(device: torch.device, dtype: str, stage: int) -> dict:
    """Against plain BatchNorm on the ranks' batches joined, running statistics included."""
    size = workload(device)
    torch.manual_seed(0)
    model = _LanguageModel(size, _Normalised(size.width), _Normalised(size.width))
    # Only a GPU has the operators that synchronise statistics.
    model.train(is_real_gpu(device))
    expected, start = reference(model, device, dtype, one_batch=True)
    kinds = set()
    watch = LambdaCallback(on_train_start=lambda *_: kinds.update(type(layer.norm) for layer in model.layers))
    options = training.small_buckets(model, stage)
    trainer = training.trainer(device, dtype, options, sync_batchnorm=True, callbacks=[watch])
    trainer.fit(Module(model), loader(batches(device, dist.get_rank())))
    if kinds != {nn.SyncBatchNorm}:
        return {"error": f"The layers were not converted: {kinds}"}
    return compare(full_state_dict(model), expected, start, dtype)


def recurrent(device: torch.device, dtype: str, stage: int, frozen: bool) -> dict:
    size = workload(device)
    # oneDNN has no fp16 LSTM on most CPUs. It plays no part on a GPU.
    torch.backends.mkldnn.enabled = False
    torch.manual_seed(0)
    model = _LanguageModel(size, _Recurrent(nn.LSTM, size.width), _Recurrent(nn.GRU, size.width))
    model.layers.requires_grad_(not frozen)
    expected, start = reference(model, device, dtype)
    training.train(model, training.shard(model, device, dtype, stage), batches(device, dist.get_rank()), dtype)
    return compare(full_state_dict(model), expected, start, dtype)


def second_stream(device: torch.device, dtype: str, stage: int, late: str) -> dict:
    size = workload(device)
    torch.manual_seed(0)
    model = _LanguageModel(size, *(_Towers(size.width, late) for _ in range(3)))
    expected, start = reference(model, device, dtype)
    optimizer = training.shard(model, device, dtype, stage, fuse_grad_accumulation=True)
    training.train(model, optimizer, batches(device, dist.get_rank()), dtype)
    return compare(full_state_dict(model), expected, start, dtype)


def tensor_parallel(device: torch.device, dtype: str, stage: int, mesh: DeviceMesh) -> dict:
    model = workload(device).build()
    expected, start = reference(model, device, dtype, ranks=mesh["shard"].size())
    for block in model.to(device).blocks:
        parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    optimizer = training.shard(model, device, dtype, stage, mesh=mesh)
    training.train(model, optimizer, batches(device, mesh.get_local_rank("shard")), dtype)
    return compare(full_state_dict(model), expected, start, dtype)


def compiled(device: torch.device, dtype: str, stage: int, backend: str) -> dict:
    graphs = []

    def counting_backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        graphs.append(graph)
        return lookup_backend(backend)(graph, inputs)

    model = workload(device).build()
    expected, start = reference(model, device, dtype)
    optimizer = training.shard(model, device, dtype, stage)
    torch.compiler.reset()
    training.train(torch.compile(model, backend=counting_backend), optimizer, batches(device, dist.get_rank()), dtype)
    row = {"graphs": len(graphs), **compare(full_state_dict(model), expected, start, dtype)}
    return row if graphs else {**row, "error": "Nothing was compiled."}


def as_cuda_graphs(device: torch.device, dtype: str, stage: int) -> dict:
    model = workload(device).build()
    expected, start = reference(model, device, dtype)
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(mode="reduce-overhead", fullgraph=True)
    optimizer = training.shard(model, device, dtype, stage)
    for tokens in batches(device, dist.get_rank()):
        torch.compiler.cudagraph_mark_step_begin()
        training.train(model, optimizer, [tokens], dtype)
    return compare(full_state_dict(model), expected, start, dtype)
