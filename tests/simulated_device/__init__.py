"""A simulated `cuda` device and `nccl` backend for machines without a GPU, with a checker for races.

The device type is `cuda` itself, so `is_cuda`, CUDA's autocast, autograd's device thread and Lightning's accelerator
are the real code, and the package runs unchanged. Work runs at once with the CPU's kernels, so no result depends on
timing. The checker works out what a GPU would have been free to reorder. These are faults, and each fails the run:

- a race between streams, or between the host and a copy of pinned memory;
- a use of memory that was released, or that the allocator may have handed out again;
- a host tensor in a collective;
- a collective that ranks pair differently, in kind, size or grouping;
- NaN in a collective's input, if `TORCH_NCCL_NAN_CHECK=1` is set.

To run a function on two ranks in a test, each on its own device and in an `nccl` group:

    results = ranks.run_simulated(2, function, *args)

To run a script or a module, with all Python processes that it starts (Lightning's ranks, or torchrun's):

    python -m tests.simulated_device --devices 2 script.py ARGS
    python -m tests.simulated_device --devices 2 -m torch.distributed.run --nproc-per-node 2 script.py ARGS

That prints the faults at the end, and exits with 1 if there are any, or else with the script's own status. A script can
tell that it is simulated by `torch.cuda.get_device_name() == "Simulated GPU"`.

Triton's kernels run in its interpreter, which is slow. So they are off unless `LIGHTNING_SHARD_KERNELS=1` is set.

A simulation does not show speed, real memory use, the limits and rounding of CUDA's kernels, CUDA graphs, or Inductor's
GPU code. It lacks sparse tensors and the operators that exist only for CUDA, such as SyncBatchNorm's and fused
attention. It does not see pinned memory that is reached through NumPy. Collectives block the host here, so NCCL's
aborts and timeouts are left to `tests/nccl_like.py`.

| File | Job |
| --- | --- |
| `native/` | The device, its operators and its collectives, in C++. They report to the checker |
| `build.py` | Compiles and caches that |
| `checker.py` | Finds races, and keeps the faults |
| `installation.py` | Loads all this into a process |
| `torch_cuda.py`, `nccl.py`, `cuda_operators.py` | What a CPU build lacks in Python |
| `triton_kernels.py` | Runs Triton's kernels on the device's memory |
| `__main__.py`, `startup/` | The command above |
"""
