"""Draws a scenario from a seed: a model, settings, and a script of actions that the docs allow."""

import random
from dataclasses import dataclass, replace

import torch

from tests.differential.loop import GRADIENT_EDITS, GRADIENT_READS, HOOKS, WEIGHT_EDITS
from tests.differential.models import CAN_BE_TIED, DETOURS, LAYERS, OPTIMIZERS, USES, Architecture, Detour, Layer, Model

# Without a Trainer, every rank's backward pass must reach some trained parameter.
ALWAYS_TRAINED = "head.bias"
STEPS_TO_LEARN = 4
CLEARINGS = ("optimizer", "optimizer, to zero", "model", "model, to zero", "by hand")


@dataclass(frozen=True)
class Action:
    """A call of a method of `Loop`."""

    name: str
    arguments: dict

    def __str__(self):
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments.items())})"


@dataclass(frozen=True)
class Scenario:
    seed: int
    world: int
    architecture: Architecture
    frozen: list[str]
    optimizer: str
    groups: list[dict]
    settings: dict
    actions: list[Action]
    late: bool  # it begins with steady steps, so that its changes meet a replayed schedule
    lr_factor: float = 1.0  # a small one makes most updates vanish in a half dtype's rounding
    several: bool = False  # each group has an optimizer of its own

    @property
    def half(self):
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.settings.get("dtype"))

    def __str__(self):
        model = self.architecture
        lines = [f"seed {self.seed}, on {self.world} ranks", f"settings: {self.settings}"]
        lines += [f"model: width={model.width}, tied_head={model.tied_head}, shuffled={model.shuffled}"]
        lines += [f"  layers.{index}: {layer}" for index, layer in enumerate(model.layers)]
        lines += [
            f"frozen: {self.frozen}",
            f"optimizer: {self.optimizer}, lr x {self.lr_factor}, several={self.several}",
        ]
        lines += [*(f"  {group}" for group in self.groups)]
        return "\n".join([*lines, "actions:", *(f"{index:4} {action}" for index, action in enumerate(self.actions))])


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def mostly(self, usual, others, probability=0.3):
        return self.choice(list(others)) if self.chance(probability) else usual

    def some(self, items, most=3):
        return self.sample(items, min(len(items), self.randint(1, most)))


def draw(seed):
    dice = Dice(seed)
    late = seed % 2 == 1
    world = dice.choices((2, 3, 4), (8, 7, 5) if late else (12, 7, 1))[0]  # four, for replicas of more than one shard
    architecture = _architecture(dice, steady=late)
    settings = _settings(dice, world, architecture)
    names = [name for name, _ in Model(architecture, seed).named_parameters()]
    optional = [name for name in names if name != ALWAYS_TRAINED]
    frozen = dice.mostly([], [dice.some(optional, len(optional))], 0.4)
    left_out = dice.mostly([], [dice.some(optional)], 0.3)
    groups = [{"params": []}, {"params": [], "lr_factor": 0.5}, {"params": [], "weight_decay": 0.0}]
    count = dice.mostly(1, (2, 3), 0.5)
    for name in dice.sample(names, len(names)) if dice.chance(0.2) else names:
        if name not in left_out:
            dice.choice(groups[:count])["params"].append(name)
    optimizer = dice.mostly(dice.choice(("SGD with momentum", "AdamW")), OPTIMIZERS, 0.7)
    script = _Script(dice, world, architecture, names, frozen, left_out)
    groups = [group for group in groups if group["params"]]
    actions = script.write_late_changes() if late else script.write()
    if dice.chance(0.2):
        layers = tuple(replace(layer, second_stream=dice.chance(0.5)) for layer in architecture.layers)
        architecture = replace(architecture, layers=layers)
    lr_factor = dice.mostly(1.0, [0.02], 0.4)
    several = dice.chance(0.4)
    if several and "growth_interval" in settings:
        # Each optimizer's step counts. The scale must not grow until a gradient overflows unless it is fused.
        settings["growth_interval"] = 2 * len(groups) + 1
    return Scenario(seed, world, architecture, frozen, optimizer, groups, settings, actions, late, lr_factor, several)


def _architecture(dice, steady):
    layers, uses = [], [use for use in USES if not (steady and use == "at random")]
    for _ in range(dice.randint(1, 4) + steady):
        kind = dice.choice(list(LAYERS))
        earlier = [index for index, layer in enumerate(layers) if layer.kind in CAN_BE_TIED]
        tied_to = dice.mostly(None, earlier, 0.5) if earlier and kind in CAN_BE_TIED else None
        recomputed = dice.mostly(None, ("reentrant", "non-reentrant"), 0.25)
        layers.append(Layer(kind, dice.mostly("always", uses, 0.45), dice.mostly(1, [2], 0.25), recomputed, tied_to))
    width = dice.mostly(dice.randint(4, 13), (64, 257), 0.06)
    return Architecture(width, tuple(layers), dice.chance(0.3), not steady and dice.chance(0.15))


def _settings(dice, world, architecture):
    """What is left out keeps its default."""
    stage = dice.randint(1, 3)
    layers = [f"layers.{index}" for index in range(len(architecture.layers))]
    options = {
        "dtype": (0.5, ("bf16", "bf16", "fp16")),
        "bucket_size": (0.8, (1, 40, 150, 600)),
        "fuse_grad_accumulation": (0.7, (True, False)),
        "overlap": (0.25, [False]),
        "replay": (0.05, [False]),
        "offload": (0.25 if stage > 1 else 0, [True]),
        "shard_size": (1, [2]) if world == 4 else (0.2, (1, 1, world)),
        "activation_checkpointing": (0.2, [dice.some(layers)]),
    }
    if stage == 3:
        options["persist_below"] = (0.9, (0, 0, 20, 60))
        options["reshard_after_forward"] = (0.3, [False])
        options["unit_classes"] = (0.15, [dice.some(layers)])
        options["replicated_classes"] = (0.15, (["stem"], ["head"]))
    settings = {"stage": stage}
    settings |= {name: dice.choice(values) for name, (share, values) in options.items() if dice.chance(share)}
    if settings.get("dtype") == "fp16":
        settings |= {"init_scale": 256.0, "growth_interval": 2}
    if settings.get("fuse_grad_accumulation") is False and "dtype" in settings:
        settings["reduce_dtype"] = "fp32"  # these are compared without any slack for rounding: see check.py
    return settings


class _Script:
    """Training steps, with other actions strewn between their parts."""

    def __init__(self, dice, world, architecture, names, frozen, left_out):
        self.dice, self.world, self.depth = dice, world, len(architecture.layers)
        self.names, self.frozen, self.left_out = names, set(frozen), list(left_out)
        self.actions, self.batches, self.saved = [], 0, False
        # Some scripts are plain, since a path that is taken only when nothing unusual happens needs testing too.
        self.rate = dice.choice((0.0, 0.2, 0.4, 0.6))

    def write(self):
        for _ in range(self.dice.randint(3, 6)):
            self.strew(self.on_weights, self.on_weights, self.on_training, self.on_training, self.on_state)
            self.training_step()
        self.add("read_state")
        return self.actions

    def write_late_changes(self):
        dice, self.rate = self.dice, max(self.rate, 0.2)
        for steady_steps in (STEPS_TO_LEARN, dice.randint(0, 2), dice.randint(0, 1)):
            for _ in range(steady_steps):
                self.steady_step()
            if dice.chance(0.6):
                self.steady_step(detour=self.detour())
            else:
                dice.choice((self.on_weights, self.on_weights, self.on_training, self.on_state))()
                self.training_step()
        self.add("read_state")
        return self.actions

    def detour(self):
        kind = self.dice.mostly("runs a collective", DETOURS, 0.75)
        ranks = range(self.world) if kind == "runs a collective" else self.dice.some(range(self.world), self.world)
        return Detour(kind, self.dice.randrange(self.depth), tuple(ranks))

    def alone(self, name, /, **arguments):
        """The others go on, or wait for this rank in a collective of their own."""
        self.add(name, **arguments, rank=self.dice.randrange(self.world))
        if self.dice.chance(0.5):
            self.add("barrier")

    def steady_step(self, **options):
        self.add("backward", batch=self.batch(), **options)
        self.add("step", closure=False)
        self.add("zero_grad", how="optimizer")

    def add(self, name, /, **arguments):
        self.actions.append(Action(name, arguments))

    def strew(self, *kinds):
        while self.dice.chance(self.rate):
            self.dice.choice(kinds)()

    def batch(self):
        self.batches += 1
        return self.batches

    def training_step(self):
        dice, count = self.dice, self.dice.mostly(1, (2, 3), 0.4)
        overflows = dice.chance(0.08)
        for index in range(count):
            last = index == count - 1
            options = {"no_sync": True} if dice.chance(0.1 if last else 0.6) else {}
            if dice.chance(self.rate / 4):
                options["penalty_on"] = dice.choice(self.names)
            if dice.chance(self.rate / 5):
                options["hook_after_forward"] = dice.choice(self.trainable())
            if dice.chance(self.rate / 3):
                options["detour"] = self.detour()
            if last and overflows:
                stepped = [name for name in self.names if name not in self.left_out]
                options["infinite"] = (dice.choice(stepped), dice.randrange(self.world))
            if index and "no_sync" not in options:
                self.before_ranks_meet()
            self.add("backward", batch=self.batch(), **options)
            if not (last and overflows):
                if dice.chance(self.rate / 3):
                    self.add("read_gradient", **self.some_read(), rank=dice.randrange(self.world))
                    self.add("barrier")
                self.strew(*[self.on_gradients] * 5, self.on_weights, self.on_training)
        if dice.chance(0.35):
            self.add("clip_by_norm", limit=dice.choice((0.1, 0.5, 100.0)), norm_type=2.0)
        if overflows or dice.chance(0.95):
            if not overflows:
                self.before_ranks_meet()
            self.add("step", closure=dice.chance(0.1))
        if overflows:
            self.add("zero_grad", how=dice.choice(CLEARINGS[2:]))
        elif dice.chance(0.93):
            self.add("zero_grad", how=dice.mostly("optimizer", CLEARINGS, 0.5))

    def before_ranks_meet(self):
        """What has a defined result only if a step or a synchronised backward pass comes next."""
        if self.dice.chance(self.rate / 2):
            self.add("read_gradient", **self.some_read(), rank=self.dice.randrange(self.world))
        elif self.dice.chance(self.rate / 3):
            self.add("assign_gradient", name=self.dice.choice(self.trainable()), by_rank=True)

    def trainable(self):
        return [name for name in self.names if name not in self.frozen]

    def some_read(self):
        return {"name": self.dice.choice(self.names), "how": self.dice.choice(list(GRADIENT_READS))}

    def on_gradients(self):
        dice, name = self.dice, self.dice.choice(self.names)
        match dice.randrange(8):
            case 0:
                self.add("clip_by_norm", limit=dice.choice((0.05, 0.3)), norm_type=dice.choice((2.0, 1.0, torch.inf)))
            case 1:
                self.add("clip_by_value", limit=dice.choice((0.03, 0.1)))
            case 2 | 3 | 4:
                self.add("edit_gradient", name=name, how=dice.choice(list(GRADIENT_EDITS)))
            case 5:
                self.add("assign_gradient", name=dice.choice(self.trainable()), by_rank=False)
            case 6:
                self.add("zero_grad", how=dice.choice([*CLEARINGS, "layers"]))
            case _:
                read = self.some_read()
                alone = {"rank": dice.randrange(self.world)} if read["how"] == "norm" and dice.chance(0.5) else {}
                self.add("read_gradient", **read, **alone)

    def on_weights(self):
        dice, name = self.dice, self.dice.choice(self.names)
        add = dice.mostly(self.add, [self.alone], 0.5)
        match dice.randrange(6):
            case 0 | 1:
                self.add("edit_weight", name=name, how=dice.choice(list(WEIGHT_EDITS)))
            case 2:
                self.add("edit_gathered", name=name, whole_model=dice.chance(0.5), first_rank_only=dice.chance(0.5))
            case 3:
                add("read_weight", name=name)
            case _:
                add("evaluate", batch=self.batch(), mode=dice.choice(("no_grad", "inference_mode")))

    def on_training(self):
        dice = self.dice
        match dice.randrange(6):
            case 0:
                names = dice.some([name for name in self.names if name != ALWAYS_TRAINED])
                self.frozen.update(names)
                self.add("set_requires_grad", names=names, value=False)
            case 1 | 2 if self.frozen:
                names = dice.some(sorted(self.frozen))
                self.frozen.difference_update(names)
                self.add("set_requires_grad", names=names, value=True)
            case 1 | 2 | 3 if self.left_out:
                names = dice.some(self.left_out)
                self.left_out = [name for name in self.left_out if name not in names]
                self.saved = False  # a saved state has too few groups now
                self.add("add_param_group", names=names)
            case 4:
                self.add("add_hook", name=dice.choice(self.trainable()), how=dice.choice(list(HOOKS)))
            case 3:
                self.add("remove_hooks")
            case _:
                self.add("change_lr", group=dice.randrange(3), factor=dice.choice((0.0, 0.5, 1.5)))

    def on_state(self):
        dice = self.dice
        if self.saved and dice.chance(0.7):
            self.add("load_state", parts=dice.choice((["model"], ["optimizer"], ["model", "optimizer"])))
        elif dice.chance(0.2):
            self.alone("read_optimizers")
        elif dice.chance(0.2):
            self.add("reload_state_dict")
        else:
            self.saved = True
            self.add("read_state")
            if dice.chance(0.5):
                self.add("load_state", parts=["model", "optimizer"])
