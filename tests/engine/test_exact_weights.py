"""Under bf16 and fp16, user code meets the parameters as it gave them, and reads and writes their exact values."""

import copy
import io
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lightning_shard import full_state_dict
from tests.engine.side_by_side import Sharded, computed_with, exactly, naming, on_ranks, small_net
from tests.marks import slow_except
from tests.training import STAGES, Net, batch, loss_of

DECAY, STEPS = 0.99, 12


def slow_sgd(params):
    """Its steps, and an average's, are far below the rounding of a half weight."""
    return torch.optim.SGD([param for param in params if param.requires_grad], lr=0.002)


class Pair(nn.Module):
    def __init__(self, frozen=True, inside=None):
        super().__init__()
        self.student, self.teacher = Net(depth=0), Net(seed=1, depth=0).requires_grad_(not frozen)
        self.inside = inside

    def forward(self, x):
        with torch.no_grad():
            if self.inside is not None:
                self.inside(self.teacher, self.student)
            taught = self.teacher(x)
        return self.student(x) - taught / 100


def each_pair(average):
    def update(teacher, student):
        for pair in zip(teacher.parameters(), student.parameters(), strict=True):
            average(*pair)

    return update


def through_state_dicts(teacher, student):
    theirs = student.state_dict()
    teacher.load_state_dict({k: DECAY * v + (1 - DECAY) * theirs[k] for k, v in teacher.state_dict().items()})


def in_state_dict(teacher, student):
    for own, theirs in zip(teacher.state_dict().values(), student.state_dict().values(), strict=True):
        own.copy_(own * DECAY + (1 - DECAY) * theirs)


def by_rows(t, s):
    for rows in (torch.arange(0, len(t), 2), slice(1, None, 2)):
        t.data[rows] = DECAY * t.data[rows] + (1 - DECAY) * s.data[rows]


AVERAGES = {
    "in place": each_pair(lambda t, s: t.mul_(DECAY).add_(s, alpha=1 - DECAY)),
    "data": each_pair(lambda t, s: t.data.lerp_(s.data.to(t.dtype), 1 - DECAY)),
    "assigned": each_pair(lambda t, s: setattr(t, "data", (1 - DECAY) * s.data + DECAY * t.data)),
    "out": each_pair(lambda t, s: torch.add(t * DECAY, s, alpha=1 - DECAY, out=t)),
    "augmented": each_pair(lambda t, s: setattr(t, "data", t.data.__iadd__((1 - DECAY) * (s.detach() - t.detach())))),
    "rows": each_pair(by_rows),
    "foreach": lambda t, s: torch._foreach_lerp_(list(t.parameters()), list(s.parameters()), 1 - DECAY),
    "state_dict": in_state_dict,
    "load_state_dict": through_state_dicts,
}


def close_to_its_path(found, expected, start):
    """The formulas differ in their fp32 roundings. A student that is rounded to bf16 would be off by 50 times more."""
    for name, value in expected.items():
        assert (found[name] - value).norm() < 2e-5 * (value - start[name]).norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "where",
    slow_except(
        ["between steps, in the optimizer"], ["between steps", "between steps, in the optimizer", "inside forward"]
    ),
)
@on_ranks(2)
def test_a_teacher_that_is_averaged_by_hand(where):
    start = {name: value for name, value in Pair().state_dict().items() if "teacher" in name}
    for number, (name, average) in enumerate(AVERAGES.items()):
        for stage in STAGES[number % 3 :][:1] if "optimizer" in where else STAGES:
            inside = average if where == "inside forward" else None
            run = Sharded(stage, Pair("optimizer" not in where, inside), slow_sgd, dtype="bf16")
            expected = dict(start)
            for _ in range(STEPS):
                before = run.weights()
                run.train(1)
                if inside is None:
                    before = run.weights()
                    with torch.no_grad():
                        average(run.model.teacher, run.model.student)
                expected = {k: v.lerp(before[k.replace("teacher", "student")], 1 - DECAY) for k, v in expected.items()}
            with naming(f"stage {stage}, {name}"):
                close_to_its_path(run.weights(), expected, start)
                run.model.inside = None
                run.train(1)
                exactly(computed_with(run.model.teacher.head.weight), run.weights()["teacher.head.weight"].bfloat16())


def typed_buffer(shadow, param):
    shadow.type_as(param).sub_((1 - DECAY) * (shadow - param))


SHADOWS = [
    (lambda p: p.detach().clone(), lambda shadow, p: shadow.lerp_(p, 1 - DECAY)),
    (lambda p: p.clone().detach(), lambda shadow, p: shadow.sub_((shadow - p).mul_(1 - DECAY))),
    (lambda p: torch.zeros_like(p).copy_(p.data), lambda shadow, p: torch._foreach_lerp_([shadow], [p], 1 - DECAY)),
    (lambda p: torch.empty(p.shape).copy_(p.data), typed_buffer),
    (lambda p: copy.deepcopy(p).data, lambda shadow, p: shadow.to(p.dtype).mul_(DECAY).add_(p.data, alpha=1 - DECAY)),
]


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"dtype": "fp16", "init_scale": 256.0}], ids=["bf16", "fp16"])
@on_ranks(2)
def test_averages_in_copies_are_fp32_and_the_same_on_all_ranks(options):
    for stage in STAGES:
        run = Sharded(stage, **options)
        param = run.model.head.weight
        shadows, expected = [take(param) for take, _ in SHADOWS], run.weights()["head.weight"]
        for _ in range(4):
            run.train(1)
            expected.lerp_(run.weights()["head.weight"], 1 - DECAY)
            with torch.no_grad():
                for shadow, (_, update) in zip(shadows, SHADOWS, strict=True):
                    update(shadow, param)
        everyone = [None] * 2
        dist.all_gather_object(everyone, shadows)
        exactly(everyone[0], everyone[1])
        torch.testing.assert_close(everyone[0], [expected] * len(SHADOWS), rtol=1e-6, atol=1e-7)
        assert {type(shadow) for shadow in everyone[0]} == {torch.Tensor}


def swapped_by_clones(model):
    stash = [param.detach().cpu().clone() for param in model.parameters()]
    yield
    for param, own in zip(model.parameters(), stash, strict=True):
        param.data.copy_(own.data)


def swapped_by_state_dict(model):
    stash = copy.deepcopy(model.state_dict())
    yield
    model.load_state_dict(stash)


def swapped_by_assignment(model):
    stash = [param.data.clone() for param in model.parameters()]
    yield
    for param, own in zip(model.parameters(), stash, strict=True):
        param.data = own


def swapped_by_a_copy_of_the_model(model):
    stash = copy.deepcopy(model)
    yield
    for param, own in zip(model.parameters(), stash.parameters(), strict=True):
        param.copy_(own)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks(2)
def test_swapping_other_weights_in_and_back_changes_nothing(mode):
    other = small_net(seed=3)
    for stage in STAGES:
        undisturbed, run = Sharded(stage, dtype="bf16"), Sharded(stage, dtype="bf16")
        for swap in (swapped_by_clones, swapped_by_state_dict, swapped_by_assignment, swapped_by_a_copy_of_the_model):
            if (swap, mode) == (swapped_by_assignment, torch.inference_mode):
                continue  # under DDP too, that leaves inference tensors in the parameters
            run.train(1), undisturbed.train(1)
            with naming(f"stage {stage}, {swap.__name__}"), mode(), warnings.catch_warnings():
                warnings.simplefilter("error")
                for _ in swap(run.model):
                    for param, value in zip(run.params, other.parameters(), strict=True):
                        param.data.copy_(value.data)
                    exactly(run.weights(), other.state_dict())
                exactly(run.weights(), undisturbed.weights())
        run.train(1), undisturbed.train(1)
        exactly(run.weights(), undisturbed.weights())


@on_ranks(2)
def test_a_copy_of_the_model_brings_its_weights_back_after_a_step():
    for stage in STAGES:
        run = Sharded(stage, dtype="bf16")
        stash = copy.deepcopy(run.model)
        run.train(1)
        run.model.load_state_dict(stash.state_dict())
        exactly(run.weights(), small_net().state_dict())


def restore_rows(weight, given):
    weight[torch.arange(len(given)) < 7] = given[:7]


def merge_and_unmerge(weight, given):
    delta = given.flip(0) / 3
    weight.data += delta
    weight.data -= delta


def merge_safely(weight, given):
    for sign in (1, -1):
        merged = weight.data.clone()
        merged += sign * given.flip(0) / 3
        weight.data = merged


EDITS = [
    restore_rows,
    merge_and_unmerge,
    merge_safely,
    lambda weight, given: weight.data[2:5].copy_(given[2:5]),
    lambda weight, given: weight.view(-1)[::3].mul_(0.9999),
    lambda weight, given: weight.t().data[0].add_(1e-5),
    lambda weight, given: setattr(weight, "data", weight.data.clamp(-0.2, 0.2) * 0.9999),
    lambda weight, given: weight.copy_(torch.where(given > 0, given, weight)),
    lambda weight, given: weight.copy_(nn.functional.normalize(weight)),
    lambda weight, given: setattr(weight, "data", torch.renorm(weight.data, 2, 0, 0.5)),
    lambda weight, given: weight.copy_(weight @ (torch.eye(7) + 1e-5)),
    lambda weight, given: weight.mul_(weight.abs() > weight.abs().median()),
    lambda weight, given: weight.copy_(torch.from_numpy(weight.detach().numpy() * 0.9999)),
    lambda weight, given: nn.init.constant_(weight, 1 / 3),
    lambda weight, given: vector_to_parameters(parameters_to_vector([weight]), [weight]),
]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@on_ranks(3)
def test_edits_give_the_bits_that_they_give_in_fp32(frozen):
    given = small_net(seed=4).stem.weight.detach()
    for stage in STAGES:
        model = small_net()
        model.stem.requires_grad_(not frozen)
        run = Sharded(stage, model, dtype="bf16", **({"offload": True} if stage == 2 else {}))
        for number, edit in enumerate(EDITS):
            run.train(1)
            expected = nn.Parameter(run.weights()["stem.weight"])
            with naming(f"stage {stage}, edit {number}"), torch.no_grad():
                edit(model.stem.weight, given), edit(expected, given)
                exactly(run.weights()["stem.weight"], expected.detach())


@on_ranks(2)
def test_parameters_look_as_they_were_given():
    for stage in STAGES:
        run = Sharded(stage, dtype="bf16")
        weight, given = run.model.head.weight, small_net().head.weight.detach()
        likes = [weight, weight.data, weight[0], torch.zeros_like(weight), weight.new_ones(2), weight * 2, weight.sum()]
        assert {like.dtype for like in likes} == {torch.float32} and weight.element_size() == 4
        assert weight.float() is weight and weight.to("cpu") is weight and "bfloat16" not in repr(weight)
        exactly(torch.tensor(weight.tolist()), given)
        exactly(torch.from_numpy(np.array(weight.detach().numpy())), given)
        for twin in (nn.Parameter(weight.detach().clone()), nn.Parameter(weight.data), nn.Parameter(weight)):
            assert isinstance(twin, nn.Parameter) and torch.equal(twin, given)
        with run.autocast():
            assert weight.dtype == torch.float32 == (weight * 2).dtype


@on_ranks(2)
def test_what_is_written_through_numpy_or_a_collective_is_kept():
    for stage in STAGES:
        run, expected = Sharded(stage, dtype="bf16"), small_net().state_dict()
        run.model.head.weight.detach().numpy()[1] = expected["head.weight"][1] = 1 / 3
        for name in ("stem.bias", "stem.weight"):
            run.model.get_parameter(name).data.fill_(dist.get_rank() + 1 / 3)
            dist.broadcast(run.model.get_parameter(name).data, 1)
            expected[name].fill_(1 + 1 / 3)
        exactly(run.weights(), expected)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@on_ranks(2)
def test_saving_by_hand_writes_each_tensors_own_bytes(dtype):
    for stage in STAGES:
        run, file, unsharded = Sharded(stage, Net(width=64), dtype=dtype, bucket_size=10**6), io.BytesIO(), io.BytesIO()
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            torch.save(run.model.head.state_dict(), file), torch.save(Net(width=64).head.state_dict(), unsharded)
            safetensors.torch.save_model(run.model, f"{dist.get_rank()}.safetensors")
        assert abs(file.tell() - unsharded.tell()) < 200
        assert not told
        saved = safetensors.torch.load_file(f"{dist.get_rank()}.safetensors")
        exactly(saved, Net(width=64).state_dict())
        before = full_state_dict(run.model)
        exactly(before, Net(width=64).state_dict())
        assert loss_of(run.model, batch(0, 0)).isfinite()


@on_ranks(2)
def test_peft_merges_and_unmerges_without_a_trace():
    import peft  # slow, so only where it is needed

    for stage in STAGES:
        model = peft.get_peft_model(small_net(), peft.LoraConfig(r=2, target_modules=["up", "head"]))
        run = Sharded(stage, model, lambda params: torch.optim.AdamW(params, 0.05), dtype="bf16")
        for _ in range(5):
            run.train(1)
            model.merge_adapter()
            merged = run.weights()["base_model.model.head.base_layer.weight"]
            model.unmerge_adapter()
        given = small_net().head.weight.detach()
        assert (merged - given).abs().max() > 0.01
        torch.testing.assert_close(run.weights()["base_model.model.head.base_layer.weight"], given, rtol=0, atol=2e-7)


@pytest.mark.parametrize("base", [list, tuple])
@on_ranks(2)
def test_parameters_in_a_subclass_of_a_sequence_are_found(base):
    for stage in STAGES:
        run = Sharded(stage, dtype="bf16")
        weights = [run.model.stem.weight] * 2
        exactly(torch.cat(type("Several", (base,), {})(weights)), torch.cat(weights))
