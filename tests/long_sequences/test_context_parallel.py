"""`context_parallel_size` against one process that has each group's batch."""

import copy

import lightning.pytorch as pl
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.testing import assert_close

from benchmarks.gpu_checks.long_sequences import SplitBlock, SplitModel
from benchmarks.gpu_checks.planned_peaks import LiveTensors
from lightning_shard import chunk_loss, describe, gathered, shard_optimizer, split_sequence
from tests import ranks
from tests.engine.side_by_side import naming, on_ranks
from tests.long_sequences.models import (
    ADAPTERS,
    DENSE,
    FAMILIES,
    FP32,
    GROUPED,
    VOCABULARY,
    assert_same_weights,
    batch,
    build,
    loss_of,
    sgd,
    train,
)
from tests.marks import slow_except
from tests.training import loader, strategy, trainer


def shard(model, size=2, stage=3, **options):
    options = {"bucket_size": 2000, **options, **({"persist_below": 0} if stage == 3 else {})}
    return shard_optimizer(model, sgd(model), stage=stage, context_parallel_size=size, **options)


def compare(make_model, size=2, options=None, device="cpu", **training):
    reference, model, source = make_model().to(device), make_model(), dist.get_rank() // size
    expected = train(reference, sgd(reference), range(dist.get_world_size() // size), device=device, **training)
    losses = train(model, shard(model, size, **(options or {})), [source], device=device, **training)
    assert_close(losses[:, 0], expected[:, source], **FP32)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("family", slow_except(["gpt_oss"], [*FAMILIES, *ADAPTERS]))
@on_ranks(2)
def test_masks_windows_and_packed_documents(family):
    """Eleven positions do not divide, and the first rank has few targets."""
    for kind, stage in [("padded", 3), ("packed", 2)]:
        with naming(kind):
            compare(lambda: build(family), options={"stage": stage}, kind=kind)


RECOMPUTED = {"activation_checkpointing": ["LlamaDecoderLayer"]}
ON_FOUR = {
    "fewer key heads than ranks": (4, {"stage": 1}),
    "two groups, replicas and offload": (2, {"shard_size": 2, "activation_offload": True, **RECOMPUTED}),
    "a group across replicas": (4, {"shard_size": 2, "stage": 2, **RECOMPUTED}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_FOUR)
@on_ranks(4)
def test_on_four_ranks(case):
    """Enough steps for the transfers to be replayed."""
    compare(lambda: chunk_loss(build("llama")), *ON_FOUR[case], steps=5, kind="plain")


@on_ranks(2)
def test_a_loss_of_the_users_own_and_outputs_are_those_of_one_process():
    def own_loss(model, data):
        output = model(data["input_ids"], data["attention_mask"], output_hidden_states=True)
        _, logits = model(**data, return_dict=False)[:2]
        hidden = sum(each.square().mean(-1).cumsum(1).mean() for each in output.hidden_states) / 100
        return hidden + (output.logits.logsumexp(-1).mean() + logits.softmax(-1)[:, -1, 5].sum())

    compare(lambda: build("llama"), loss=own_loss)
    compare(lambda: build("llama"), length=1, kind="plain", loss=lambda model, data: model(**data).logits.std())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LlamaForSequenceClassification", "BertForMaskedLM"])
@on_ranks(2)
def test_other_heads_and_an_encoder(name):
    def make_model():
        torch.manual_seed(0)
        return getattr(hf, name)(getattr(hf, name).config_class(**DENSE)).eval()

    def classify(model, data):
        return model(**{**data, "labels": torch.tensor([0, 1])}).loss

    compare(make_model, loss=classify if "Classification" in name else loss_of)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(2)
def test_transformers_own_checkpointing_with_two_lengths_in_one_backward(reentrant):
    def make_model():
        model = build("llama")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    compare(make_model, loss=lambda model, data: loss_of(model, data) + loss_of(model, batch(0, length=8)))


@pytest.mark.slow
@on_ranks(2, fresh=True)
def test_compiled():
    model, reference = build("llama"), build("llama")
    train(reference, sgd(reference), [0])
    train(torch.compile(model, backend="aot_eager"), shard(model, stage=2), [0])
    assert_same_weights(model, reference)


def own_model():
    torch.manual_seed(0)
    return SplitModel(VOCABULARY, width=16, heads=4, layers=2)


def own_loss(model, data):
    return model(data["input_ids"])


def on_the_device():
    options = {"activation_checkpointing": ["SplitBlock"], "activation_offload": True}
    compare(own_model, options=options, device="cuda", loss=own_loss, length=12)
    compare(lambda: build("llama"), device="cuda")


@on_ranks(2)
def test_a_model_of_ones_own():
    compare(own_model, loss=own_loss, length=12)


@pytest.mark.slow
def test_a_model_of_ones_own_and_a_llama_on_the_simulated_device():
    ranks.run_simulated(2, on_the_device)


@on_ranks(2)
def test_generation_copies_and_a_rank_alone_in_gathered():
    reference, model, data = build("llama").eval(), build("llama").eval(), batch(dist.get_rank())
    shard(model)
    assert "2 ranks share each sequence" in describe(model).summary
    sample = {"inputs": data["input_ids"], "max_new_tokens": 2 + dist.get_rank(), "do_sample": False}
    assert_close(model.generate(**sample), reference.generate(**sample))
    assert_close(loss_of(copy.deepcopy(model), data), loss_of(reference, data))
    with gathered(model):
        if dist.get_rank() == 0:
            assert_close(loss_of(model, data), loss_of(reference, data))
    ids = batch(0)["input_ids"]
    with torch.no_grad():
        step = [each(ids[:, :1], cache=each(ids, use_cache=True).cache).logits for each in (model, reference)]
        assert_close(*step, **FP32)
        with pytest.raises(ValueError, match="Pass use_cache=True"):
            model(ids[:, :1], cache=model(ids).cache)


class Shifting(nn.Module):
    """Mixes in the token before, with a weight that starts at zero."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.share = inner, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.inner(x + self.share * F.pad(x, (0, 0, 1, -1)))


@on_ranks(2)
def test_different_batches_within_a_group_are_refused():
    model = build("llama")
    shard(model)
    for changed in ({"input_ids": batch(dist.get_rank())["input_ids"]}, {"labels": batch(dist.get_rank())["labels"]}):
        with pytest.raises(ValueError, match="must have the same batch"):
            model(**{**batch(0), **changed})


@on_ranks(2)
def test_a_trial_at_set_up_finds_a_layer_that_mixes_positions():
    for path in ("mlp", "self_attn.k_proj"):
        model = build("llama")
        model.set_submodule(f"model.layers.1.{path}", Shifting(model.get_submodule(f"model.layers.1.{path}")))
        with pytest.raises(ValueError, match="mixes positions outside attention"):
            shard(model)


def refusal(make_model, size):
    model = make_model()
    with pytest.raises(ValueError) as caught:
        shard(model, size)
    assert all(type(param) is nn.Parameter for param in model.parameters()) and "forward" not in vars(model)
    return str(caught.value)


def convolving():
    return hf.Lfm2ForCausalLM(hf.Lfm2Config(**GROUPED, layer_types=["conv", "full_attention"]))


def state_space():
    return hf.MambaForCausalLM(hf.MambaConfig(**DENSE))


def three_heads():
    return build("llama", hidden_size=12, num_attention_heads=3, num_key_value_heads=3)


def activated_adapter():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5])
    return peft.get_peft_model(build("llama"), config)


REFUSED = [
    (convolving, 2, "mixes positions outside attention"),
    (state_space, 2, "mixes positions outside attention"),
    (three_heads, 2, "does not divide the 3 attention heads"),
    (activated_adapter, 2, "begins at a position of the whole sequence"),
    (own_model, 3, "does not divide the 2 ranks"),
]


@pytest.mark.parametrize(("make_model", "size", "message"), slow_except(REFUSED[:1], REFUSED))
def test_what_would_be_wrong_is_refused_at_set_up(make_model, size, message):
    assert any(message in each for each in ranks.run(2, refusal, make_model, size))


@pytest.mark.slow
@on_ranks(2, fresh=True)
def test_a_model_that_splits_nothing_is_refused():
    model = nn.Linear(2, 2)
    optimizer = shard(model)
    model(torch.ones(2)).sum().backward()
    with pytest.raises(ValueError, match=r"must call lightning_shard\.split_sequence"):
        optimizer.step()


def activation_bytes(size, chunked):
    sizes = {"hidden_size": 64, "intermediate_size": 224, "head_dim": 8, "num_attention_heads": 8, "use_cache": False}
    model = build("llama", **sizes, num_key_value_heads=4, num_hidden_layers=3, vocab_size=1024)
    optimizer = shard(chunk_loss(model) if chunked else model, size)
    peaks = []
    for length in (16, 1040):  # the difference leaves out the weights and gradients
        with LiveTensors() as meter:
            train(model, optimizer, [0], steps=1, length=length, kind="plain")
        peaks.append(meter.peak)
    return peaks[1] - peaks[0]


@pytest.mark.slow
@pytest.mark.parametrize("chunked", [False, True])
def test_four_ranks_hold_three_tenths_of_the_activations(chunked):
    whole, split = (max(ranks.run(4, activation_bytes, size, chunked)) for size in (1, 4))
    print(f"{split / whole:.3f} of the bytes")
    assert split < 0.3 * whole


def fail_between_two_exchanges():
    def fail(*_):
        raise KeyError("on purpose")

    class Failing(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = own_model()

        def training_step(self, data):
            if self.global_step == 3 and self.global_rank == 1:
                self.model.blocks[1].norm.register_forward_hook(fail)
            return own_loss(self.model, data)

        def configure_optimizers(self):
            return sgd(self)

    trainer(strategy(3, context_parallel_size=2)).fit(Failing(), loader([batch(0)] * 5))


@pytest.mark.slow
def test_a_rank_that_waits_in_an_exchange_hears_of_anothers_failure():
    assert all("on purpose" in message for message in ranks.errors(2, fail_between_two_exchanges))


class Branching(nn.Module):
    """A token takes one of two layers, so the ranks of a group use different parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.blocks = nn.ModuleList(SplitBlock(16, 4) for _ in range(2))
        self.early, self.late = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, tokens):
        split = split_sequence(self, tokens)
        x = self.blocks[0](split.cut(self.embedding(tokens)), split)
        count = max(6 - split.start, 0)
        parts = zip((self.early, self.late), (x[:, :count], x[:, count:]), strict=True)
        x = torch.cat([layer(part) for layer, part in parts if part.numel()], 1)
        return split.gather(self.blocks[1](x, split)).square().mean()


@pytest.mark.slow
@on_ranks(2)
def test_ranks_of_a_group_that_use_different_parameters():
    compare(Branching, options={"stage": 2, "bucket_size": 200}, loss=own_loss, length=12, steps=4)
