"""QLoRA as users write it, with transformers and peft, and its checkpoints."""

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig

from lightning_shard import describe
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.engine.params.lazy import Lazy
from lightning_shard.engine.plan.components import components_of
from lightning_shard.hub.export import export_full, export_safetensors
from tests import ranks
from tests.engine.side_by_side import exactly, on_ranks
from tests.marks import slow_except
from tests.quantised.models import MAIN_KINDS, Net, flat
from tests.training import FP32, Module, batch, batches, loader, one_process, sgd, strategy, trainer

CONFIGS = {
    "4-bit": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    "8-bit": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 320, "num_hidden_layers": 2}
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2)).save_pretrained(folder)
    return str(folder)


class QLora(Module):
    def __init__(self, folder, bits):
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=CONFIGS[bits](), device_map="cpu"
        )
        base = peft.prepare_model_for_kbit_training(base, gradient_checkpointing_kwargs={"use_reentrant": False})
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        super().__init__(peft.get_peft_model(base, config).train())

    def training_step(self, data, index):
        tokens = (data[0].abs() * 10).long() % 32
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss


def is_ordinary(model):
    parts = [part for layer in model.modules() for p in layer.parameters(False) for part in components_of(p, [layer])]
    tensors = [holder for part in parts for holder in part.holders]
    return tensors and not any(isinstance(each, Lazy) for each in tensors)


@pytest.mark.parametrize("bits", slow_except(["4-bit", "torchao"], CONFIGS))
@on_ranks(2)
def test_qlora_equals_ddp_and_is_an_ordinary_model_afterwards(llama, bits):
    ours, theirs, seen = QLora(llama, bits), QLora(llama, bits), []
    layer = ours.net.base_model.model.model.layers[0].mlp.up_proj.base_layer
    weight, cls = layer.weight, type(layer.weight)
    look = LambdaCallback(on_train_start=lambda _, module: seen.append(describe(module).summary))
    trainer(strategy(3), callbacks=[look]).fit(ours, loader(batches(3)))
    # DDP cannot broadcast torchao's weights.
    trainer(DDPStrategy(init_sync=bits != "torchao")).fit(theirs, loader(batches(3)))
    assert f"sharded: 14 {type(weight).__name__}" in seen[0]
    assert_close(flat(ours.state_dict()), flat(theirs.state_dict()), **FP32)
    assert is_ordinary(ours) and weight is layer.weight and type(weight) is cls
    assert not any("forward" in vars(layer) for layer in ours.modules() if isinstance(layer, torch.nn.Linear))
    tokens = torch.arange(8)[None]
    assert_close(*(each.net.merge_and_unload()(tokens).logits for each in (ours, theirs)), rtol=0, atol=1e-2)


def save_qlora(folder, bits, path):
    module = QLora(folder, bits)
    save = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint(path))
    trainer(strategy(3, checkpoint_format="sharded"), callbacks=[save]).fit(module, loader(batches(1)))
    return flat(module.state_dict()), peft.get_peft_model_state_dict(module.net)


@pytest.mark.parametrize("bits", slow_except(["4-bit"], ["4-bit", "torchao"]))
def test_a_sharded_checkpoint_exports_as_a_file_or_an_adapter_but_is_not_cast_or_merged(llama, bits, tmp_path):
    saved, file = str(tmp_path / "saved.ckpt"), tmp_path / "full.ckpt"
    (weights, adapter), _ = ranks.run(2, save_qlora, llama, bits, saved)
    export_full(saved, file)
    exactly(flat(torch.load(file)["state_dict"]), weights)
    export_safetensors(saved, tmp_path / "adapter", dtype=torch.float32)
    exactly(safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors"), adapter)
    with pytest.raises(CheckpointError, match="a cast would damage"):
        export_full(saved, tmp_path / "cast.ckpt", dtype=torch.bfloat16)
    with pytest.raises(CheckpointError, match="--lora adapter"):
        export_safetensors(saved, tmp_path / "merged", lora="merge")
    assert not list(tmp_path.glob("merged/*"))


def fit_and_save(kind, checkpoint_format, path):
    run = trainer(strategy(3, checkpoint_format=checkpoint_format), max_epochs=1)
    save = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint(path))
    run.callbacks.append(save)
    run.fit(Module(Net(kind)), loader(batches(1)))


class AsOnTwoRanks(Module):
    def training_step(self, data, index):
        return super().training_step(data, index) * (dist.get_world_size() / 2 if dist.get_rank() < 2 else 0)


def resume(kind, path, stage):
    module = AsOnTwoRanks(Net(kind, seed=5, moved=stage == 2))
    trainer(strategy(stage), max_epochs=2).fit(module, loader([batch(dist.get_rank(), 1)]), ckpt_path=path)
    assert is_ordinary(module)
    assert_close(flat(module.net.state_dict()), flat(one_process(Net(kind), sgd, 2, steps=2)), **FP32)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_a_run_resumes_with_the_saved_base_on_another_number_of_ranks(kind, checkpoint_format, tmp_path):
    path = str(tmp_path / "saved.ckpt")
    ranks.run(2, fit_and_save, kind, checkpoint_format, path)
    ranks.run(3, resume, kind, path, 3)
    if checkpoint_format == "sharded":  # each rank has written its own part of the base
        ranks.run(2, resume, kind, path, 2)
        first, second = (file.stat().st_size for file in sorted((tmp_path / "saved.ckpt").glob("*.distcp")))
        assert second > first / 2


@pytest.mark.parametrize("kind", MAIN_KINDS)
@on_ranks(2)
def test_an_average_of_the_weights_leaves_the_base_alone(kind):
    module, given = Module(Net(kind)), flat(Net(kind).state_dict())
    trainer(strategy(3), callbacks=[WeightAveraging()]).fit(module, loader(batches(3)))
    steps = [flat(one_process(Net(kind), sgd, 2, steps)) for steps in (1, 2, 3)]
    for key, value in flat(module.net.state_dict()).items():
        if ".base." in key:
            exactly(value, given[key])
        else:
            assert_close(value, sum(each[key] for each in steps) / 3, **FP32)
