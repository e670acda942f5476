"""Plans with an example input: what is counted, what a model may do, and the advice."""

import copy
import dataclasses

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import lightning_shard
from lightning_shard import plan

ROWS, WIDTH = 2**16, 64
HALF = 2 * ROWS * WIDTH  # the bytes of one activation


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512))


def language_model(layers):
    with torch.device("meta"):
        return nn.Sequential(nn.Embedding(1024, 512), *(Block() for _ in range(layers)), nn.Linear(512, 1024))


def tokens(batch_size):
    return torch.empty(batch_size, 2048, dtype=torch.long, device="meta")


def activations(model, batch, **options):
    return plan(model, example_input=batch, **options)["stage 2"].activation_bytes


class Layer(nn.Linear):
    def __init__(self, rest):
        super().__init__(WIDTH, WIDTH)
        self.rest = rest

    def forward(self, x):
        return self.rest(self, super().forward(x))


def rows():
    return torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device="meta")


def test_logits_and_their_loss_are_counted():
    # The input, and in backward the log-probabilities, their gradient and that of the logits, all in fp32.
    explicit = Layer(lambda _, y: F.cross_entropy(y.float(), torch.zeros(ROWS, dtype=torch.long)))
    assert activations(explicit, rows()) == pytest.approx(7 * HALF, rel=0.02)
    result = plan(nn.Linear(WIDTH, WIDTH), example_input=rows())
    assert result["stage 2"].activation_bytes == pytest.approx(7 * HALF, rel=0.02)
    assert "taken for the logits" in str(result) and "taken for" not in str(plan(explicit, example_input=rows()))


def test_the_plan_is_for_cudas_autocast():
    model = Layer(lambda _, y: (2 * y.softmax(-1)).sum())
    assert activations(model, rows(), device_type="cpu") == pytest.approx(4 * HALF, rel=0.01)
    assert activations(model, rows()) == pytest.approx(7 * HALF, rel=0.01)


def asserting(layer, y):
    assert y.isfinite().all()
    return y.mean()


def logging(layer, y):
    layer.history = [y.mean().item(), float(y.sum())]
    if torch.rand(()) < 0.5 or torch.rand(1).item() < 0.5:
        raise AssertionError("a layer that is dropped at random must count")
    return {"loss": y.mean(), "other": y}


def in_fp32(layer, y):
    with torch.autocast(y.device.type, enabled=False):
        return F.linear(y[:1].float(), layer.weight, layer.bias).mean()


@pytest.mark.parametrize("rest", [asserting, logging, in_fp32])
def test_habits_of_models(rest):
    assert 2 * HALF <= activations(Layer(rest), rows()) <= 5 * HALF


def test_masks_keep_their_values():
    def loss_fn(model, batch):
        return model(batch["x"][batch["mask"]]).mean()

    model, mask = nn.Linear(WIDTH, WIDTH), torch.ones(4, dtype=torch.bool)
    x = torch.ones(4, 64, WIDTH)
    assert activations(model, {"x": x, "mask": mask}, loss_fn=loss_fn) > activations(
        model, {"x": x, "mask": torch.arange(4) < 1}, loss_fn=loss_fn
    )


def routing(layer, y):
    chosen = torch.zeros(ROWS, dtype=torch.bool)
    chosen[y.argmax(0)] = True  # it had values until now
    return y[chosen.nonzero()].mean()


@pytest.mark.parametrize("rest", [routing, lambda _, y: y[: y.argmax().item()].mean()])
def test_shapes_that_depend_on_weights_are_refused(rest):
    with pytest.raises(ValueError, match="shapes depend on its weights' values"):
        activations(Layer(rest), rows())


def test_layers_that_loop_over_the_sequence_are_refused_early():
    steps = []

    def scan(layer, y):
        for _ in range(10**6):
            steps.append(None)
            y = y * 2

    with pytest.raises(ValueError, match="loops over the sequence"):
        activations(nn.Sequential(*(Layer(scan) for _ in range(32))), rows(), persist_below=0)
    assert len(steps) <= 1000


def test_the_plan_says_that_it_guesses_what_cudnn_keeps():
    result = plan(nn.LSTM(8, 8), example_input=torch.ones(4, 2, 8), loss_fn=lambda model, x: model(x)[0].sum())
    assert "cuDNN does not say" in str(result)


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, momentum=None), nn.Dropout())

    def training_step(self, batch, batch_idx):
        loss = self.net(batch.x.to(self.device)).mean()
        self.log("loss", loss)
        return loss


def test_a_lightning_module_is_planned_by_its_training_step_and_left_alone():
    model, batch = Module(), Batch(torch.ones(8, WIDTH))
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        result = plan(model, 2, "1GB", example_input=batch)
    assert result.recommended.largest_batch > 10**5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(random, torch.get_rng_state()) and all(param.grad is None for param in model.parameters())
    with torch.device("meta"):
        on_meta = plan(Module(), 2, "1GB", example_input=batch)
    assert on_meta.recommended.peak_bytes == pytest.approx(result.recommended.peak_bytes, abs=batch.x.nbytes)


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4.5), ("torchao int8", 8)])
def test_a_model_that_a_library_has_quantised(kind, bits):
    from tests.quantised.models import Net

    result = plan(Net(kind, width=512), 4, example_input=torch.ones(8, 7), persist_below=2**12)
    base = 4 * 2 * 512**2
    assert result.parameters - result.trainable_parameters == pytest.approx(base, rel=0.01)
    saved = result["stage 2"].device_bytes - result["stage 3"].device_bytes
    assert saved == pytest.approx(3 / 4 * base * bits / 8, rel=0.03)
    # At stage 3 both blocks are gathered at once. At either stage one weight is widened to bf16 for its product.
    for option, gathered in ((result["stage 2"], 0), (result["stage 3"], base * bits / 8)):
        assert option.peak_bytes - option.device_bytes == pytest.approx(gathered + 2 * base / 4, rel=0.15)


def test_the_largest_batch_fits_and_the_next_does_not():
    model = language_model(2)
    first = plan(model, 4, "2GB", example_input=tokens(1))
    largest = first["stage 3"].largest_batch
    assert first.reserve == 2 * 10**8 and largest > 10
    at, above = (plan(model, 4, "2GB", example_input=tokens(size))["stage 3"] for size in (largest, largest + 1))
    assert at.peak_bytes <= 18 * 10**8 < above.peak_bytes
    assert (at.fits, above.fits, at.largest_batch, above.largest_batch) == (True, False, largest, largest)
    assert plan(model, 4, "2GB", example_input=tokens(largest + 1), reserve="0GB")["stage 3"].fits


def test_checkpointing_is_offered_where_it_helps():
    model = language_model(8)
    result = plan(model, 4, "2GB", example_input=tokens(32))
    chosen = plan(model, 4, "2GB", example_input=tokens(32), activation_checkpointing=True).recommended
    assert result.recommended == chosen and chosen.activation_bytes < result["stage 1"].activation_bytes / 2
    assert f"Trainer({chosen.trainer_arguments})" in str(result) and '["Block"]' in chosen.trainer_arguments


def test_checkpointing_is_preferred_to_offload():
    model, question = language_model(8), {"example_input": tokens(1), "reserve": "0GB"}
    memory = plan(model, 2, example_input=tokens(1))["stage 3"].peak_bytes - 1
    result = plan(model, 2, memory, **question)
    assert [option.offload for option in result.options if option.fits] == [True, True]
    assert not result.recommended.offload and "with activation checkpointing, with a peak" in str(result)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "fp32", "state_dtype": "int8", "activation_checkpointing": [nn.Linear], "persist_below": 0},
        {"dtype": "fp16", "master_grad": False, "keep_fp32": ["Linear"], "bucket_size": 99},
    ],
)
def test_the_trainer_arguments_choose_what_was_planned(options):
    result = plan(nn.Linear(4, 4), 16, example_input=torch.ones(2, 4), accumulate_grad_batches=3, **options)
    names = {**vars(lightning_shard), "DDPStrategy": DDPStrategy}
    arguments = eval(f"dict({result['stage 3, offload'].trainer_arguments})", names)
    assert arguments["devices"] * arguments["num_nodes"] == 16 and arguments["accumulate_grad_batches"] == 3
    trainer = L.Trainer(**{**arguments, "devices": 1, "num_nodes": 1}, accelerator="cpu", barebones=True)
    settings = dataclasses.replace(trainer.strategy.settings, precision=trainer.precision_plugin.settings)
    found = {**vars(settings), **vars(settings.precision)}
    named = {"activation_checkpointing": ("Linear",), "keep_fp32": ("Linear",)}
    expected = {"stage": 3, "offload": True, "dtype": "bf16", **{k: named.get(k, v) for k, v in options.items()}}
    assert {name: found[name] for name in expected} == expected
    assert isinstance(eval(f"dict({result['DDP'].trainer_arguments})", names)["strategy"], DDPStrategy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "7B"}, "needs the model, not its size"),
        ({"example_input": "text"}, "no batch in it"),
        ({"example_input": torch.ones(0, 4)}, "batch size of example_input=0"),
        ({"example_input": torch.empty(10**9, 4, device="meta")}, "from 1 to 1,048,576"),
        ({"example_input": torch.ones(2, 5)}, "could not run on fake tensors at a batch of 2"),
        ({"model": nn.Linear(4, 4).requires_grad_(False)}, "any trainable parameter"),
        ({"example_input": None, "activation_checkpointing": True}, "needs an example_input"),
        ({"activation_checkpointing": True}, "repeats no block"),
        ({"activation_checkpointing": ["Block"]}, "no module of this model"),
        ({"device_type": "tpu"}, "'cuda', 'cpu'"),
        ({"devices": 10**9}, "from 1 to 1,048,576"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(**{"model": nn.Linear(4, 4), "example_input": torch.ones(2, 4), **arguments})
