"""Fine-tunes a Llama-style model in a plain PyTorch loop, with tensor parallelism and `shard_optimizer`.

torchrun --standalone --nproc-per-node=2 examples/tensor_parallel_loop.py
torchrun --standalone --nproc-per-node=8 examples/tensor_parallel_loop.py --stage=3 --text notes.txt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from text_files import InputError, read_documents, run_script, token_blocks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_shard import full_state_dict, shard_optimizer


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--text", nargs="+", help="files or folders; the default is Python's language reference")
    parser.add_argument("--encoding", help="of files that are not UTF-8 and have no byte-order mark")
    parser.add_argument("--tensor-parallel-size", type=int, default=2)
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16" if torch.cuda.is_available() else "fp32")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--held-out", type=int, default=8, help="blocks kept back to measure perplexity")
    parser.add_argument("--output", type=Path, default="outputs/tensor_parallel_loop.pt", help="is replaced")
    options = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    if not ranks or options.tensor_parallel_size < 1 or ranks % options.tensor_parallel_size:
        parser.error(f"start this with torchrun, on a multiple of {options.tensor_parallel_size} ranks")
    return options


def split_layers(model, mesh):
    """Splits each block's MLP over the mesh, and its attention too if the heads divide evenly."""
    if not hasattr(model.base_model, "layers") or not hasattr(model.base_model.layers[0].mlp, "gate_proj"):
        raise InputError(f"split_layers knows Llama-style models. Edit its plan for {type(model).__name__}.")
    plan = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    heads_divide = model.config.num_key_value_heads % mesh.size() == 0
    for layer in model.base_model.layers:
        parallelize_module(layer, mesh, plan)
        if heads_divide and (of_attention := attention_plan(layer.self_attn)):
            parallelize_module(layer.self_attn, mesh, of_attention)


def attention_plan(attention):
    """None if it has a parameter that this plan does not know, since such a one might see only its rank's heads."""
    plan = {f"{name}_proj": ColwiseParallel() for name in "qkv"} | {"o_proj": RowwiseParallel()}
    for name in ("q_norm", "k_norm"):
        weight = getattr(getattr(attention, name, None), "weight", None)
        if weight is not None and weight.shape == (attention.head_dim,):
            # All heads share this norm, as in Qwen3, so its gradient must be summed over the ranks' heads.
            plan[name] = SequenceParallel(sequence_dim=2, use_local_output=True)
    return plan if {name.split(".")[0] for name, _ in attention.named_parameters()} == set(plan) else None


def main():
    options = parse_options()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # This also starts the process group, and on CUDA selects the rank's device.
    shape = (int(os.environ["WORLD_SIZE"]) // options.tensor_parallel_size, options.tensor_parallel_size)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("shard", "tensor_parallel"))
    shard, shards = mesh["shard"].get_local_rank(), mesh["shard"].size()
    documents, tokenizer = read_documents(options.text, options.encoding), AutoTokenizer.from_pretrained(options.model)
    train, held_out = token_blocks(documents, tokenizer, options.block_size, options.held_out)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    split_layers(model, mesh["tensor_parallel"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    optimizer = shard_optimizer(model, optimizer, stage=options.stage, dtype=options.dtype, mesh=mesh)

    def loss_on(block):
        tokens = block[None].to(device)
        with torch.autocast(device, torch.bfloat16, enabled=options.dtype == "bf16"):
            return model(tokens, labels=tokens, use_cache=False).loss

    @torch.no_grad()
    def perplexity():
        model.eval()
        return torch.stack([loss_on(block) for block in held_out]).mean().exp().item()

    before = perplexity()
    model.train()
    for step in range(options.steps):
        # The ranks of one tensor-parallel group compute one forward pass together, so they take the same block.
        loss = loss_on(train[(step * shards + shard) % len(train)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

    after, weights = perplexity(), full_state_dict(model)  # every rank takes part in both
    if dist.get_rank() == 0:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        torch.save(weights, options.output)
        print(f"Held-out perplexity: {before:.2f} before, {after:.2f} after\nSaved to {options.output}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_script(main)
