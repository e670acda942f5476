"""`chunk_loss` and `deferred_logits` against the stock loss."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from lightning.fabric import Fabric
from torch import nn
from torch.testing import assert_close

from benchmarks.gpu_checks.planned_peaks import LiveTensors
from lightning_shard import ShardedEMA, chunk_loss, deferred_logits, full_state_dict, shard_optimizer
from lightning_shard.engine.params.gatherer import Gatherer
from lightning_shard.logits import tiles
from tests import ranks
from tests.accelerator.support import assert_similar_update
from tests.engine.side_by_side import on_ranks
from tests.hub.families import FAMILIES as OTHERS
from tests.long_sequences.models import (
    ADAPTERS,
    DENSE,
    FAMILIES,
    FP32,
    VOCABULARY,
    assert_same_weights,
    batch,
    build,
    sgd,
    train,
)
from tests.marks import slow_except


def small_tiles():
    return mock.patch.multiple(tiles, HOST_TILE=(8, 64), DEVICE_TILE=(8, 64))


def loss_and_gradients(model, **data):
    model.zero_grad()
    loss = model(**data).loss
    (3 * loss).backward()
    return loss, {name: param.grad for name, param in model.named_parameters()}


def other(family):
    name, settings = OTHERS[family]
    kind = getattr(hf, name)
    return kind(kind.config_class(**settings)).eval()


@pytest.mark.parametrize("family", slow_except(["soft cap", "mixtral", "lora on the head"], [*FAMILIES, *ADAPTERS]))
def test_loss_and_gradients_are_the_stock_ones(family):
    model = build(family)
    cases = [batch(0), {**batch(0), "num_items_in_batch": 7}, {**batch(0), "shift_labels": batch(1)["labels"]}]
    expected = [loss_and_gradients(model, **data) for data in cases]
    chunk_loss(model)
    with small_tiles(), mock.patch.object(tiles, "half_matmul", wraps=tiles.half_matmul) as product:
        assert_close([loss_and_gradients(model, **data) for data in cases], expected, **FP32)
    assert product.call_count >= len(cases) * 2 * 9


def test_a_batch_without_targets_gives_what_the_stock_loss_gives():
    model, data = build("llama"), {**batch(0), "labels": torch.full((2, 11), -100)}
    expected = loss_and_gradients(model, **data)
    assert_close(loss_and_gradients(chunk_loss(model), **data), expected, equal_nan=True)


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_label_outside_the_vocabulary_raises(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        chunk_loss(build("llama"))(**{**batch(0), "labels": torch.full((2, 11), label)})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "t5", "bert"])
def test_models_that_are_no_plain_decoders(family):
    model, ids = other(family), batch(0)["input_ids"] % 32
    model.config.decoder_start_token_id = 0
    data = {"input_ids": ids, "labels": ids, "attention_mask": batch(0)["attention_mask"]}
    expected = loss_and_gradients(model, **data)
    assert_close(loss_and_gradients(chunk_loss(model), **data), expected, **FP32)


def test_logits_are_there_for_whoever_reads_them():
    model, data = build("soft cap"), batch(0)
    expected = model(**data).logits
    sample = model.generate(data["input_ids"], max_new_tokens=2)
    chunk_loss(model)
    assert_close(model(data["input_ids"], data["attention_mask"]).logits, expected)
    assert_close(model.generate(data["input_ids"], max_new_tokens=2), sample)
    output = model(**data)
    assert_close(output.logits[:, :-1].argmax(-1), expected[:, :-1].argmax(-1))
    assert_close(torch.softmax(output.logits, -1), expected.softmax(-1))
    late = model(**data)
    late.loss.backward()
    sgd(model).step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        late.logits.argmax(-1)


def after_a_metric(model, data):
    output = model(**data)
    with torch.no_grad():
        output.logits.argmax(-1)
    return output.logits.logsumexp(-1).square().mean()


def as_a_teacher(model, data):
    with torch.no_grad():
        taught = model(**{**data, "input_ids": data["input_ids"].flip(1)}).logits
    own = F.cross_entropy((taught / 2).flatten(0, 1), data["input_ids"].flatten())
    return model(**data).loss * own + F.mse_loss(model(**data).logits.softmax(-1), taught.softmax(-1))


def with_operators(model, data):
    logits = model(**data).logits
    return (abs(1 - logits) * (logits >= 0) / (1 + (logits <= 0))).mean() + (logits @ torch.ones(VOCABULARY)).mean()


@pytest.mark.parametrize("loss", [after_a_metric, as_a_teacher, with_operators])
def test_logits_that_are_read_later_have_the_graph_of_their_own_call(loss):
    plain, chunked = build("llama"), chunk_loss(build("llama"))
    for model in (plain, chunked):
        loss(model, batch(0)).backward()
    assert_close([each.grad for each in chunked.parameters()], [each.grad for each in plain.parameters()], **FP32)


@torch.no_grad()
def test_edits_that_uncomputed_logits_would_miss_are_refused():
    model = chunk_loss(build("llama"))
    output = model(**batch(0), output_hidden_states=True)
    output.hidden_states[-1].mul_(2)
    with pytest.raises(RuntimeError, match="weight or input has changed"):
        output.logits.argmax(-1)
    logits = model(**batch(0)).logits
    shifted = logits[:, :-1]
    with pytest.raises(RuntimeError, match="Edit them first"):
        logits[..., :3] = 7
    del shifted
    logits[..., :3] = 7
    assert logits[:, :-1][..., :3].eq(7).all()


@on_ranks(2)
def test_logits_of_averaged_weights_are_not_computed_from_others():
    model = chunk_loss(build("llama"))
    shard_optimizer(model, sgd(model), stage=2)
    average = ShardedEMA(model, decay=0.5)
    average.update()
    with average.swapped(), torch.no_grad():
        logits = model(**batch(0)).logits
    with pytest.raises(RuntimeError, match="weight or input has changed"):
        logits.argmax(-1)


@on_ranks(2)
def test_lightning_gathers_logits_that_are_not_computed_yet():
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    expected = torch.stack([build("llama")(**batch(rank)).logits for rank in range(2)])
    assert_close(fabric.all_gather(chunk_loss(build("llama"))(**batch(dist.get_rank())).logits), expected)


def test_copies_and_pickles_chunk_their_own_loss():
    model = chunk_loss(chunk_loss(build("llama")))
    assert "labels" in inspect.signature(model.forward).parameters
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        output = twin(**batch(0))
        output.loss.backward()
        assert not isinstance(output.logits, torch.Tensor)
        assert twin.lm_head.weight.grad is not None and model.lm_head.weight.grad is None


def test_what_cannot_be_reproduced_is_refused():
    with pytest.raises(ValueError, match="holds no transformers model"):
        chunk_loss(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="language-modelling head"):
        chunk_loss(hf.LlamaForSequenceClassification(hf.LlamaConfig(**DENSE)))
    model = build("llama")
    model.lm_head = nn.Conv1d(16, VOCABULARY, 1)
    with pytest.raises(ValueError, match=r"is no plain torch\.nn\.Linear"):
        chunk_loss(model)
    model = chunk_loss(build("llama"))
    for name, loss in {
        "logsumexp": lambda logits, **_: logits.logsumexp(-1).square().mean(),
        "__getitem__": lambda logits, **_: logits[..., :5].sum(),
        "cross_entropy": lambda logits, labels, **_: F.cross_entropy(logits[0], labels[0], label_smoothing=0.1),
    }.items():
        model.loss_function = loss
        with pytest.raises(ValueError, match=f"`{name}` needs all of them.*Leave out chunk_loss"):
            model(**batch(0))
    assert isinstance(model(batch(0)["input_ids"]).logits, torch.Tensor)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_any_other_head(reduction):
    torch.manual_seed(0)
    head, hidden = nn.Linear(8, VOCABULARY).double(), torch.randn(2, 11, 8, dtype=torch.float64, requires_grad=True)
    labels = batch(0)["labels"]

    def results(logits):
        capped = 2 * torch.tanh(logits[:, :-1] / 2)
        loss = F.cross_entropy(capped.flatten(0, 1), labels[:, 1:].flatten(), reduction=reduction)
        return loss, torch.autograd.grad(loss.square().sum(), [hidden, *head.parameters()])

    with small_tiles():
        assert_close(results(deferred_logits(head, hidden)), results(head(hidden)))


def test_the_heads_gradient_is_summed_in_fp32():
    """With 256 tiles of tokens, a sum in bf16 would be off by several percent."""
    torch.manual_seed(0)
    head, hidden, targets = nn.Linear(8, 16, bias=False), torch.rand(2048, 8), torch.zeros(2048, dtype=torch.long)
    (exact,) = torch.autograd.grad(F.cross_entropy(head(hidden), targets), head.weight)
    with small_tiles(), torch.autocast("cpu"):
        F.cross_entropy(deferred_logits(head, hidden), targets).backward()
    assert (head.weight.grad - exact).norm() < 2**-8 * exact.norm()


def test_head_and_loss_peak_at_a_tenth(tokens=2048, vocabulary=4000):
    """The weight and its gradient are counted too. benchmarks/chunked_loss.py has the full size."""

    def peak(logits_of):
        head, hidden = nn.Linear(8, vocabulary), torch.randn(tokens, 8)
        with LiveTensors() as meter:
            F.cross_entropy(logits_of(head, hidden), torch.zeros(tokens, dtype=torch.long)).backward()
        return meter.peak

    assert peak(deferred_logits) < 0.1 * peak(nn.Module.__call__)


def compare_sharded(family, stage, device="cpu", **options):
    reference = build(family).to(device)
    expected = train(reference, sgd(reference), range(2), device=device)
    model = chunk_loss(build(family))
    options |= {"persist_below": 0} if stage == 3 else {}
    optimizer = shard_optimizer(model, sgd(model), stage=stage, bucket_size=2000, **options)
    with small_tiles():
        losses = train(model, optimizer, [dist.get_rank()], device=device)
    assert_close(losses[:, 0], expected[:, dist.get_rank()], **FP32)
    assert_same_weights(model, reference)


SHARDED = [(family, stage) for family in ("tied", "bias", *ADAPTERS) for stage in (1, 2, 3)]


@pytest.mark.parametrize(("family", "stage"), slow_except([("tied", 3), ("bias", 2)], SHARDED))
@on_ranks(2)
def test_sharded(family, stage):
    for fused in (True, False):
        compare_sharded(family, stage, fuse_grad_accumulation=fused)


@pytest.mark.slow
def test_on_the_simulated_device():
    ranks.run_simulated(2, compare_sharded, "tied", 3, "cuda", fuse_grad_accumulation=True)


@pytest.mark.parametrize("dtype", slow_except(["bf16"], ["bf16", "fp16"]))
@on_ranks(2)
def test_in_a_half_dtype_the_head_is_gathered_no_more_often_than_without(dtype):
    weights, gathers = [], []
    for prepare in (lambda model: model, chunk_loss):
        model = prepare(build("bias"))
        options = {"stage": 3, "persist_below": 0, "fuse_grad_accumulation": True}
        options |= {"init_scale": 256.0} if dtype == "fp16" else {}
        spy = mock.patch.object(Gatherer, "_note_gathered", autospec=True, side_effect=Gatherer._note_gathered)
        with small_tiles(), spy as gathered:
            optimizer = shard_optimizer(model, sgd(model), dtype=dtype, **options)
            train(model, optimizer, [dist.get_rank()], half={"bf16": torch.bfloat16, "fp16": torch.float16}[dtype])
        gathers.append(gathered.call_count)
        weights.append(full_state_dict(model))
    assert 0 < gathers[1] <= gathers[0]
    assert_similar_update(weights[1], weights[0], build("bias"), share=4 * 2**-8)


@pytest.mark.slow
def test_compiled():
    model = build("soft cap")
    expected = loss_and_gradients(model, **batch(0))
    chunk_loss(model).compile(backend="aot_eager")
    assert_close(loss_and_gradients(model, **batch(0)), expected, **FP32)
