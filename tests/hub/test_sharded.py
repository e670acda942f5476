"""`from_pretrained` and `save_pretrained` on several ranks, against one process that uses transformers alone."""

import errno
import os
from functools import partial
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from lightning.fabric import Fabric
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from lightning_shard import (
    CheckpointError,
    from_pretrained,
    full_state_dict,
    record_init,
    save_pretrained,
    shard_optimizer,
)
from lightning_shard.checkpoint import ranges
from lightning_shard.fabric import GroupShardedStrategy as FabricStrategy
from lightning_shard.hub import model_weights
from tests import ranks
from tests.checkpoint.support import assert_same, disk_limit, listing
from tests.hub.families import DECODER, tensors_of, weights_in, write
from tests.training import loader, strategy, trainer

ranks.preload("transformers.models.llama.modeling_llama", "peft")


def tokens(reader, step):
    return torch.randint(3, 32, (2, 6), generator=torch.Generator().manual_seed(10 * step + reader))


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.5)


class Tuned(pl.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.build = build

    def configure_model(self):
        self.model = self.build()

    def training_step(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss

    def configure_optimizers(self):
        return sgd(self)


def fit(build, plan):
    reader = dist.get_rank() // plan.tensor_parallel_size
    trainer(plan).fit(module := Tuned(build), loader([tokens(reader, step) for step in range(2)]))
    return module.model


def trained_alone(model, readers, optimizer=None):
    optimizer = optimizer or sgd(model)
    for step in range(2):
        for reader in range(readers):
            (model(ids := tokens(reader, step), labels=ids).loss / readers).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_trained(folder, hub, readers):
    expected = trained_alone(hf.AutoModelForCausalLM.from_pretrained(hub), readers).state_dict()
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)
    assert weights_in(Path(folder)).keys() == weights_in(hub).keys()


def _experts(hub):
    with mock.patch.object(ranges, "_read_exactly", wraps=ranges._read_exactly) as read:
        model = fit(lambda: from_pretrained(hf.AutoModelForCausalLM, hub), strategy(3))
    total = sum(value.nbytes for value in weights_in(hub).values())
    assert sum(len(call.args[2]) for call in read.call_args_list) / total == pytest.approx(1 / 2, abs=0.05)

    with mock.patch.object(model_weights, "collect", wraps=model_weights.collect) as collect:
        save_pretrained(model, "out")
    gathered = [sum(param.nbytes for param in call.args[0].parameters()) for call in collect.call_args_list]
    assert max(gathered) < 0.7 * total and sum(gathered) < 1.2 * total
    assert_trained("out", hub, readers=2)

    before = listing(".")
    dist.barrier()
    with disk_limit(20_000), pytest.raises(OSError, match=rf"Cannot write \S+/out: {os.strerror(errno.EFBIG)}"):
        save_pretrained(model, "out", dtype="bf16")
    assert listing(".") == before


@pytest.mark.slow
def test_experts_are_read_in_halves_trained_and_saved_one_by_one(tmp_path):
    write("mixtral", tmp_path, num_hidden_layers=2)
    ranks.run(2, _experts, tmp_path)


def _with_sparse_activations(folder):
    """Gemma 3n's setting. It keeps the features that stand out among all of a token's."""
    config = hf.AutoConfig.from_pretrained(folder)
    config.activation_sparsity_pattern = [0.95, 0.0]
    return config


def _tensor_parallel(folder):
    for hub in (folder / "mixtral", folder / "qwen3"):
        model = fit(partial(from_pretrained, hf.AutoModelForCausalLM, hub), strategy(3, tensor_parallel_size=2))
        assert isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor)
        save_pretrained(model, hub.name)
        assert_trained(hub.name, hub, readers=dist.get_world_size() // 2)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    mesh = model.lm_head.weight.device_mesh
    for style, cause in (("packed_colwise", "in strides"), ("unit_colwise", "over two axes")):
        plan = mock.patch.object(hf.Qwen3Config, "base_model_tp_plan", {"layers.*.self_attn.q_proj": style})
        with plan, pytest.raises(ValueError, match=f"{cause}.*tp_mesh=None"):
            from_pretrained(hf.AutoModelForCausalLM, hub, tp_mesh=mesh)
    with pytest.raises(ValueError, match="compares features that its own plan"):
        from_pretrained(hf.AutoModelForCausalLM, hub, tp_mesh=mesh, config=_with_sparse_activations(hub))
    with pytest.raises(ValueError, match="has no tensor-parallel plan"):
        from_pretrained(hf.AutoModel, folder / "resnet", tp_mesh=mesh)


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_models_own_tensor_parallel_plan_is_applied(world, tmp_path):
    """Qwen3 normalises each head, and those norms need the sum of their gradients over the group."""
    config = hf.Qwen3Config(**DECODER, head_dim=8, tie_word_embeddings=True, initializer_range=0.2)
    hf.Qwen3ForCausalLM(config).save_pretrained(tmp_path / "qwen3")
    for family in ("mixtral", "resnet"):
        write(family, tmp_path / family)
    ranks.run(world, _tensor_parallel, tmp_path)


def _accumulating(hub):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("shard", "tensor_parallel"))
    model = from_pretrained(hf.AutoModelForCausalLM, hub, tp_mesh=mesh["tensor_parallel"])
    optimizer = shard_optimizer(model, sgd(model), mesh=mesh, stage=3)
    expected = trained_alone(hf.AutoModelForCausalLM.from_pretrained(hub), readers=2).state_dict()
    torch.testing.assert_close(full_state_dict(trained_alone(model, readers=2, optimizer=optimizer)), expected)


def test_the_gradient_of_a_norm_of_each_head_is_summed_once_when_micro_batches_accumulate(tmp_path):
    hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8, initializer_range=0.2)).save_pretrained(tmp_path)
    ranks.run(2, _accumulating, tmp_path)


def _split_adapters(hub, given):
    def adapted(base):
        if given:
            return peft.PeftModel.from_pretrained(base, hub / "adapter", is_trainable=True)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear"))

    class Watched(Tuned):
        def on_train_start(self):
            self.start = full_state_dict(self.model)

    module = Watched(lambda: adapted(from_pretrained(hf.AutoModelForCausalLM, hub)))
    trainer(strategy(3, tensor_parallel_size=2)).fit(module, loader([tokens(0, step) for step in range(2)]))
    reference = adapted(hf.AutoModelForCausalLM.from_pretrained(hub))
    if not given:
        reference.load_state_dict({name: value for name, value in module.start.items() if "lora_A" in name}, False)
    torch.testing.assert_close(module.start, reference.state_dict())
    save_pretrained(module.model, "trained")
    expected = peft.get_peft_model_state_dict(trained_alone(reference, readers=1))
    torch.testing.assert_close(weights_in(Path("trained")), expected)


@pytest.mark.parametrize("given", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["new", "given"])
def test_adapters_are_split_with_their_tensor_parallel_layers(given, tmp_path):
    base = hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8, initializer_range=0.2))
    base.save_pretrained(tmp_path)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    ranks.run(2, _split_adapters, tmp_path, given)


def _adapters(hub):
    def build():
        config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["norm"], task_type="CAUSAL_LM")
        return peft.get_peft_model(from_pretrained(hf.AutoModelForCausalLM, hub), config)

    model = fit(build, strategy(3))
    save_pretrained(model, "adapter")
    assert listing("adapter") == ["adapter_config.json", "adapter_model.safetensors"]
    assert all(value.any() for value in weights_in(Path("adapter")).values())
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    torch.testing.assert_close(loaded(tokens(0, 0)).logits, model(tokens(0, 0)).logits)

    with pytest.raises(CheckpointError, match="is an adapter"):
        from_pretrained(hf.AutoModelForCausalLM, "adapter")

    def go_on():
        return peft.PeftModel.from_pretrained(
            from_pretrained(hf.AutoModelForCausalLM, hub), "adapter", is_trainable=True
        )

    save_pretrained(fit(go_on, strategy(2)), "again")
    base = hf.AutoModelForCausalLM.from_pretrained(hub)
    expected = trained_alone(peft.PeftModel.from_pretrained(base, "adapter", is_trainable=True), readers=2)
    torch.testing.assert_close(weights_in(Path("again")), peft.get_peft_model_state_dict(expected))


def test_a_peft_model_gives_its_adapter_which_can_be_trained_further(tmp_path):
    write("llama", tmp_path)
    ranks.run(2, _adapters, tmp_path)


def test_an_adapter_whose_initialisation_was_not_recorded_is_refused(tmp_path):
    model = peft.get_peft_model(from_pretrained(write("llama", tmp_path), tmp_path), peft.LoraConfig(r=2))
    with pytest.raises(RuntimeError, match=r"(?s)lora_A.*configure_model"):
        tensors_of(model)


def test_each_adapter_gets_the_files_that_peft_would_write(tmp_path):
    base = write("llama", tmp_path / "hub").from_pretrained(tmp_path / "hub")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False))
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["embed_tokens"]))
    model.save_pretrained(theirs := tmp_path / "theirs")
    save_pretrained(model, ours := tmp_path / "ours")
    for name in (".", "other"):
        assert_same(weights_in(ours / name), weights_in(theirs / name))
        assert peft.PeftConfig.from_pretrained(ours / name) == peft.PeftConfig.from_pretrained(theirs / name)


def test_an_adapter_that_transformers_has_added_is_saved_alone(tmp_path):
    model = write("llama", tmp_path / "hub").from_pretrained(tmp_path / "hub")
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "theirs")
    save_pretrained(model, tmp_path / "ours")
    assert_same(weights_in(tmp_path / "ours"), weights_in(tmp_path / "theirs"))


def test_a_merged_model_is_not_saved_beside_its_adapter(tmp_path):
    model = peft.get_peft_model(write("llama", tmp_path).from_pretrained(tmp_path), peft.LoraConfig(r=2))
    save_pretrained(model, tmp_path / "out")
    with pytest.raises(CheckpointError, match="holds an adapter"):
        save_pretrained(model.merge_and_unload(), tmp_path / "out")


def test_an_adapter_may_be_made_of_the_weights_in_the_files(tmp_path):
    kind, config = write("llama", tmp_path), peft.LoraConfig(r=2, init_lora_weights="olora")
    with record_init():
        model = peft.get_peft_model(from_pretrained(kind, tmp_path), config)
    expected = peft.get_peft_model(kind.from_pretrained(tmp_path), config)
    torch.testing.assert_close(tensors_of(model), tensors_of(expected))


def _without_a_trainer(hub):
    model = from_pretrained(hf.AutoModelForCausalLM, hub)
    shard_optimizer(model, sgd(model), stage=2, dtype="bf16")
    save_pretrained(model, "plain")
    assert_same(weights_in(Path("plain")), weights_in(hub))  # the masters, and not their roundings

    fabric = Fabric(accelerator="cpu", devices=2, strategy=FabricStrategy(stage=3, persist_below=0))
    fabric.launch()
    with fabric.init_module(empty_init=True):
        model = from_pretrained(hf.AutoModelForCausalLM, hub)
    model, _ = fabric.setup(model, sgd(model))
    save_pretrained(model, "fabric")
    assert_same(weights_in(Path("fabric")), weights_in(hub))


def test_a_plain_loop_and_fabric(tmp_path):
    write("llama", tmp_path)
    ranks.run(2, _without_a_trainer, tmp_path)
