"""Models built on the meta device, through a Trainer."""

import gc
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from lightning_shard import full_state_dict, load_pretrained, record_init, shard_optimizer
from lightning_shard.meta_init.materializer import Materializer
from tests import ranks
from tests.training import FP32, STAGES, Module, Net, batch, batches, loader, one_process, sgd, strategy, trainer


class Custom(Net):
    """A tie across units, a bare parameter, a non-persistent buffer, and an initialisation of its own."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.gain = nn.Parameter(torch.tensor([0.5, 1.0, 1.5]))
        self.register_buffer("shift", 1 / 3 ** torch.arange(3.0), persistent=False)
        nn.init.trunc_normal_(self.stem.weight, mean=0.3, std=0.1, a=0.2, b=0.4)
        self.head.bias.data.fill_(0.25)

    def forward(self, x):
        return super().forward(x) * self.gain + self.shift


class OnMeta(Module):
    """Calls `build` on the meta device, and `afterwards` outside it."""

    def __init__(self, build=Custom, afterwards=lambda module: None):
        super().__init__()
        self.net, self.build, self.afterwards = None, build, afterwards

    def configure_model(self):
        if self.net is None:
            with torch.device("meta"):
                self.net = self.build()
            self.afterwards(self)

    def on_fit_start(self):
        self.first = full_state_dict(self.net)


def replayed(build):
    with record_init(), torch.device("meta"):
        model = build()
    materializer = Materializer(model)
    return {name: materializer.value(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}


def trained_from(first, data_ranks, steps=3):
    reference = Custom()
    reference.load_state_dict(first)
    return one_process(reference, sgd, data_ranks, steps)


def check_own_initialisation():
    first = replayed(Custom)
    assert first["gain"].tolist() == [0.5, 1, 1.5] and first["head.bias"].eq(0.25).all()
    assert (first["stem.weight"] - 0.3).abs().max() <= 0.1
    expected = trained_from(first, dist.get_world_size())
    for chosen in [*map(strategy, STAGES), strategy(3, offload=True), strategy(2, shard_size=1)]:
        module = OnMeta(lambda: Custom(seed=dist.get_rank()))
        trainer(chosen).fit(module, loader(batches(3)))
        assert_close(module.first, first, rtol=0, atol=0)
        assert_close(full_state_dict(module.net), expected, **FP32)
        assert module.net.blocks[2].up.weight is module.net.blocks[0].up.weight
    module = OnMeta()
    trainer(strategy(3, dtype="bf16")).fit(module, loader(batches(1)))
    assert_close(module.first, first, rtol=0, atol=0)
    assert torch.equal(module.net.shift, Custom().shift)


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 3])
def test_own_initialisation_is_the_same_for_every_stage_and_rank_count(world):
    ranks.run(world, check_own_initialisation)


def check_other_ways_to_build():
    expected = trained_from(replayed(Custom), 2)
    for stage in STAGES:
        run = trainer(strategy(stage))
        with run.init_module(empty_init=True):
            module = Module(Custom())
        assert module.net.gain.is_meta
        run.fit(module, loader(batches(3)))
        assert_close(full_state_dict(module.net), expected, **FP32)

        with record_init(), torch.device("meta"):
            model = Custom()
        optimizer = shard_optimizer(model, sgd(model.parameters()), stage=stage)
        for data in batches(3):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(data[0]), data[1]).backward()
            optimizer.step()
        assert_close(full_state_dict(model), expected, **FP32)

        with record_init(), torch.device("meta"):
            module = Module(Net())
        module.net.head.bias.data.fill_(-4.6)
        trainer(strategy(stage), max_epochs=0).fit(module, loader(batches(1)))
        assert full_state_dict(module.net)["head.bias"].eq(-4.6).all()


@pytest.mark.slow
def test_init_module_a_plain_loop_and_an_edit_after_the_build():
    ranks.run(2, check_other_ways_to_build)


def check_no_hook_is_left():
    gc.collect()
    hooks = nn.modules.module._global_parameter_registration_hooks
    before, module = len(hooks), OnMeta(afterwards=lambda module: during.append(len(hooks)))
    during = []
    module.on_fit_start = lambda: during.append(len(hooks))
    trainer(strategy(3)).fit(module, loader(batches(1)))
    assert during == [before + 1, before]


def test_the_global_hook_is_gone_before_training_starts():
    ranks.run(1, check_no_hook_is_left, fresh=True)


def fit_unknown(kind):
    def build():
        model = Net()
        if kind == "unwritten":
            model.extra = nn.Parameter(torch.empty(3))
        else:
            model.extra = nn.Parameter(model.head.bias.data)
        return model

    trainer(strategy(3)).fit(OnMeta(build), loader(batches(1)))


@pytest.mark.parametrize(("kind", "reason"), [("unwritten", "elements unwritten"), ("aliased", "the same memory")])
def test_what_cannot_come_out_right_is_refused_on_every_rank(kind, reason):
    for message in ranks.errors(2, fit_unknown, kind):
        assert "net.extra" in message and reason in message


def check_checkpoints():
    def unwritten():
        model = Custom(seed=5)
        model.gain = nn.Parameter(torch.empty(3))
        return model

    whole = OnMeta()
    trainer(strategy(2), max_epochs=2).fit(whole, loader(batches(2)))
    for form in ("full", "sharded"):
        first = trainer(strategy(3, checkpoint_format=form))
        first.fit(OnMeta(), loader(batches(2)))
        first.save_checkpoint(f"{form}.ckpt")
        for stage in STAGES:
            module = OnMeta(unwritten)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*meta.*")
                trainer(strategy(stage), max_epochs=2).fit(module, loader(batches(2)), ckpt_path=f"{form}.ckpt")
            assert_close(full_state_dict(module), full_state_dict(whole), **FP32)


@pytest.mark.slow
def test_a_checkpoint_fills_a_meta_model():
    ranks.run(2, check_checkpoints)


def check_tensor_parallelism():
    def split(module):
        styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(module.net.blocks[1], module.device_mesh["tensor_parallel"], styles)

    def build():
        model = Custom()
        model.blocks[1].up, model.blocks[1].down = nn.Linear(12, 24), nn.Linear(24, 12)
        return model

    first, reference = replayed(build), build()
    reference.load_state_dict(first)
    expected = one_process(reference, sgd, 2, steps=2)
    for stage in STAGES:
        module = OnMeta(build, split)
        trainer(strategy(stage, tensor_parallel_size=2)).fit(module, loader(batches(2, dist.get_rank() // 2)))
        assert_close(module.first, first, rtol=0, atol=0)
        assert_close(full_state_dict(module.net), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_tensor_parallelism_on_a_two_by_two_mesh():
    ranks.run(4, check_tensor_parallelism)


class Language(OnMeta):
    def training_step(self, data, index):
        return self.net(data, labels=data).loss


def check_pretrained(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    tokens = [torch.randint(50, (2, 6), generator=torch.Generator().manual_seed(dist.get_rank()))] * 2
    eager = Language()
    eager.net = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    eager.on_fit_start = lambda: None
    trainer("ddp").fit(eager, loader(tokens))
    for stage in STAGES:
        module = Language(
            lambda: transformers.AutoModelForCausalLM.from_config(config), lambda it: load_pretrained(it.net, folder)
        )
        trainer(strategy(stage)).fit(module, loader(tokens))
        assert_close(full_state_dict(module.net), eager.net.state_dict(), **FP32)
        assert module.net.lm_head.weight is module.net.model.embed_tokens.weight


@pytest.mark.slow
def test_pretrained_weights_train_as_after_from_pretrained(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    ranks.run(2, check_pretrained, str(tmp_path))


def peak_bytes(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        action()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def check_memory_at_set_up():
    def build():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(24)))

    layer, world = 4 * 256 * 256, dist.get_world_size()
    # In fp32 layers' worth: bf16 weights where they are whole, and the masters' shard.
    for stage, kept in ((1, 12 + 24 / world), (2, 12 + 24 / world), (3, 24 / world)):
        gc.collect()
        run, module = trainer(strategy(stage, dtype="bf16"), max_epochs=0), OnMeta(build)
        module.on_fit_start = lambda: None
        peak = peak_bytes(lambda: run.fit(module, loader([batch(0, 0)]))) / layer  # noqa: B023
        assert kept <= peak < kept + 3 < 24, (stage, peak)


@pytest.mark.slow
def test_no_rank_holds_the_model_whole():
    ranks.run(3, check_memory_at_set_up)
