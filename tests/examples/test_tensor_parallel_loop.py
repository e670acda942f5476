import pytest
import torch
from tensor_parallel_loop import split_layers
from text_files import read_documents, token_blocks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_shard import full_state_dict, shard_optimizer
from tests.engine.side_by_side import on_ranks
from tests.examples.scripts import perplexities, run_example

pytestmark = pytest.mark.slow


def test_a_two_by_two_mesh_equals_one_process(tmp_path, tiny_llama):
    text = tmp_path / "notes.txt"
    text.write_text("".join(f"{number} squared is {number**2}.\n" for number in range(30)))
    options = [f"--model={tiny_llama}", f"--text={text}", "--block-size=16", "--held-out=2", "--steps=4", "--lr=1e-3"]
    [printed] = run_example("tensor_parallel_loop", tmp_path, [*options, "--stage=3"], world=4)

    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    train, held_out = token_blocks(read_documents(str(text)), AutoTokenizer.from_pretrained(tiny_llama), 16, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens in train[:8].split(2):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    # Adam magnifies the rounding of a gradient near zero; 1e-5 is a hundredth of one step's move.
    saved = torch.load(tmp_path / "outputs" / "tensor_parallel_loop.pt")
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=1e-5)
    assert perplexities(printed)[1] == pytest.approx(model(held_out, labels=held_out).loss.exp().item(), abs=0.01)


def with_normalised_heads(family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=32, num_hidden_layers=1, head_dim=8, eos_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("family", ["qwen3", "olmo2"], ids=["a norm for each head", "a norm over all heads"])
@on_ranks(2)
def test_norms_inside_attention_get_their_whole_gradient(family):
    reference, model = with_normalised_heads(family), with_normalised_heads(family)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("shard", "tensor_parallel"))
    split_layers(model, mesh["tensor_parallel"])
    assert isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor) == (family == "qwen3")
    sharded = shard_optimizer(model, torch.optim.SGD(model.parameters(), 1.0), mesh=mesh)
    tokens = torch.arange(2, 18)[None]
    for each, optimizer in ((reference, torch.optim.SGD(reference.parameters(), 1.0)), (model, sharded)):
        each(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
    torch.testing.assert_close(full_state_dict(model), reference.state_dict(), rtol=0, atol=1e-6)
