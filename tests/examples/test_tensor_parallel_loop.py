import pytest
import torch
from text_files import read_documents, token_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer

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
