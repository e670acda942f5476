"""DistributedFusedLamb as an ordinary optimizer, with no sharding."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from lightning_shard.optim.lamb import DistributedFusedLamb
from tests import ranks
from tests.kernels.paths import PATHS, counting_launches, taking
from tests.optim.lamb_reference import GOLDEN, PlainLamb, assert_golden, golden_options, golden_parameters

SHAPES = [(61, 50), (), (0,), (2, 3, 2, 2), (7,)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_params(dtype=torch.float32, device="cpu"):
    # Below 0.5, six roundings of fp32 stay within the tolerance of 1.5e-7.
    return [nn.Parameter((torch.rand(shape) * 0.8 - 0.4).to(device, dtype)) for shape in SHAPES]


def give_grads(params):
    for param in params:
        param.grad = torch.randn_like(param)
    return [param.grad.clone() for param in params]


def is_vector(param):
    return param.ndim == 1


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_matches_paddle(path, case):
    with taking(path) as device:
        params = golden_parameters(device)
        optimizer = DistributedFusedLamb(params.values(), **golden_options(params, case))
        for grads, expected in zip(GOLDEN["grads"], case["params_after_step"], strict=True):
            for name, param in params.items():
                param.grad = torch.tensor(grads[name], device=device).view_as(param)
            optimizer.step()
            assert_golden(params, expected)


@pytest.mark.parametrize("path", PATHS)
def test_groups_schedulers_strides_and_unused_parameters(path):
    with taking(path) as device:
        params = make_params(device=device)
        params[0].data = params[0].data.T.contiguous().T
        params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
        groups = [{"params": params[:2]}, {"params": []}, {"params": params[2:], "lr": 0.02, "weight_decay": 0.3}]
        optimizer = DistributedFusedLamb(groups, lr=0.01, max_grad_norm=0.5, exclude_from_weight_decay_fn=is_vector)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        reference = PlainLamb(params, max_grad_norm=0.5)
        reference.weight_decay = [0.01, 0.01, 0, 0.3, 0]
        for step in range(6):
            grads = give_grads(params)
            if step in (0, 3):
                grads[3] = params[3].grad = None
            reference.lr = [lr * 0.5**step for lr in (0.01, 0.01, 0.02, 0.02, 0.02)]
            reference.step(grads)
            optimizer.step()
            scheduler.step()
            assert torch.equal(params[0].grad, grads[0])
    reference.assert_matches(params)
    assert [optimizer.state[param]["step"].item() for param in params] == [6, 6, 6, 4, 6]
    assert [optimizer.state[param]["exp_avg_sq"].shape for param in params] == SHAPES


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("use_master_param_norm", [True, False])
def test_half_parameters_are_stepped_through_masters(dtype, use_master_param_norm):
    params = make_params(dtype)
    optimizer = DistributedFusedLamb(params, lr=0.03, use_master_param_norm=use_master_param_norm)
    reference = PlainLamb(params, lr=0.03, norm_dtype=torch.float64 if use_master_param_norm else dtype)
    for step in range(6):
        if step == 3:
            params[4].data[0] = reference.params[4][0] = 0.25
        reference.step(give_grads(params))
        optimizer.step()
    masters = [optimizer.state[param]["master"] for param in params]
    reference.assert_matches(masters)
    assert all(torch.equal(param, master.to(dtype)) for param, master in zip(params, masters, strict=True))


def test_float64_keeps_its_precision_beside_other_dtypes():
    params = make_params(torch.float64) + make_params()
    optimizer, reference = DistributedFusedLamb(params), PlainLamb(params)
    for _ in range(3):
        reference.step(give_grads(params))
        optimizer.step()
    reference.assert_matches(params)
    torch.testing.assert_close(params[0].detach(), reference.params[0], rtol=0, atol=1e-14)


def test_a_zero_direction_moves_nothing():
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.zeros(3)
    DistributedFusedLamb([param], weight_decay=0).step()
    assert param.tolist() == [1, 1, 1]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_gradient_changes_nothing_and_says_so(value):
    params = make_params()
    optimizer = DistributedFusedLamb(params)
    give_grads(params)
    optimizer.step()
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    params[4].grad[1] = value
    with pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
    torch.testing.assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_a_closure_is_run_with_gradients_enabled():
    param = nn.Parameter(torch.ones(4))

    def closure():
        (loss := param.sum()).backward()
        return loss

    assert DistributedFusedLamb([param], lr=0.25).step(closure).item() == 4
    torch.testing.assert_close(param.detach(), torch.full((4,), 0.75))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_a_restored_optimizer_goes_on_identically(dtype, way):
    params = make_params(dtype)
    options = {"max_grad_norm": 0.5, "use_master_param_norm": False, "exclude_from_weight_decay_fn": is_vector}
    optimizer = DistributedFusedLamb(params, lr=0.01, **options)
    for _ in range(2):
        give_grads(params)
        optimizer.step()
    if way == "state_dict":
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        twin = DistributedFusedLamb(copy.deepcopy(params), **options)
        twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    else:
        twin = copy.deepcopy(optimizer) if way == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
    for param, grad in zip(twin.param_groups[0]["params"], give_grads(params), strict=True):
        param.grad = grad
    optimizer.step()
    twin.step()
    torch.testing.assert_close(twin.param_groups[0]["params"], params, rtol=0, atol=0)
    torch.testing.assert_close(twin.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_launches_do_not_grow_with_tensors_or_groups():
    def launches(count, device):
        params = [nn.Parameter(torch.ones(3, device=device)) for _ in range(count)]
        optimizer = DistributedFusedLamb([{"params": [param], "lr": 0.1 / (1 + i)} for i, param in enumerate(params)])
        give_grads(params)
        optimizer.step()
        with counting_launches() as names:
            optimizer.step()
        return names

    with taking("triton") as device:
        few, many = launches(1, device), launches(8, device)
    assert few == many and {"_moments_kernel", "_apply_kernel"} < set(few)


@pytest.mark.parametrize(
    "option",
    [{"lr": -1}, {"lr": torch.nan}, {"eps": 0}, {"betas": (0.9, 1)}, {"betas": [0.9]}, {"weight_decay": -1}],
    ids=str,
)
def test_bad_settings_are_refused_in_groups_too(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must"):
        DistributedFusedLamb(make_params(), **option)
    with pytest.raises(ValueError, match=f"{next(iter(option))} must"):
        DistributedFusedLamb([{"params": make_params(), **option}])


def test_other_mistakes():
    with pytest.raises(ValueError, match="max_grad_norm must be positive"):
        DistributedFusedLamb(make_params(), max_grad_norm=0)
    with pytest.raises(ValueError, match="max_grad_norm holds for all parameters"):
        DistributedFusedLamb([{"params": make_params(), "max_grad_norm": 1}])
    with pytest.raises(TypeError, match="must be a function"):
        DistributedFusedLamb(make_params(), exclude_from_weight_decay_fn=["bias"])
    embedding = nn.Embedding(3, 2, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse=False"):
        DistributedFusedLamb(embedding.parameters()).step()


def test_state_of_another_model_is_refused_before_anything_changes():
    params, other = make_params(), make_params()[::-1]
    optimizer, twin = DistributedFusedLamb(params), DistributedFusedLamb(other)
    give_grads(params + other)
    optimizer.step()
    twin.load_state_dict(optimizer.state_dict())
    before = copy.deepcopy(other)
    with pytest.raises(ValueError, match="another model"):
        twin.step()
    torch.testing.assert_close(other, before, rtol=0, atol=0)


def train_under_ddp(**options):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(9, 2))
    optimizer = DistributedFusedLamb(model.parameters(), lr=0.01, max_grad_norm=0.5, **options)
    reference = PlainLamb(model.parameters(), lr=0.01, max_grad_norm=0.5)
    for inputs in torch.randint(-4, 5, (4, 2, 9)).float():
        optimizer.zero_grad()
        model(inputs[torch.distributed.get_rank()]).sum().backward()
        optimizer.step()
        reference.step([inputs.mean(0).expand(2, 9), torch.ones(2)])
    reference.assert_matches(model.parameters())


def test_under_ddp():
    ranks.run(2, train_under_ddp)


def test_clipping_before_the_reduction_is_refused_under_ddp():
    assert all("stage=1" in message for message in ranks.errors(2, train_under_ddp, clip_after_allreduce=False))
