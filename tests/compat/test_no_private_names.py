"""Private names of other packages are used only in `_compat/` and `plugin/lightning_private.py`.

Types are not known here, so the rule is stricter than that: source may use a name with a leading underscore only if
lightning_shard itself defines it. Where torch's classes have the same name, it may be used only on `self`.
"""

import ast
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.tensor import DTensor

PACKAGE = Path(__file__).parents[2] / "lightning_shard"
EXEMPT = ["_compat", "plugin/lightning_private.py"]

NAMEDTUPLE_METHODS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
TORCH_NAMES = {*dir(DTensor), *dir(nn.Module()), *dir(torch.optim.SGD([torch.ones(1)])), *dir(torch)}
BY_NAME = {"getattr", "setattr", "hasattr", "delattr", "attrgetter", "get", "pop", "setdefault"}


def is_private(name):
    allowed = name in NAMEDTUPLE_METHODS or name.startswith(("__", "_foreach_", "_lightning_shard"))
    return name.startswith("_") and not allowed


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_names(tree):
    """Methods, class attributes and whatever is assigned on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef):
                yield member.name
            elif isinstance(member, ast.Assign | ast.AnnAssign):
                targets = member.targets if isinstance(member, ast.Assign) else [member.target]
                yield from (target.id for target in targets if isinstance(target, ast.Name))


def leading_text(node):
    node = node.values[0] if isinstance(node, ast.JoinedStr) and node.values else node
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def private_uses(tree, ours):
    """The line and name of each use of a private name that is not `ours`."""
    only_ours = ours - TORCH_NAMES
    for node in ast.walk(tree):
        names, permitted = [], only_ours
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            paths = [f"{module}.{alias.name}".strip(".").split(".") for alias in node.names]
            names, permitted = [part for path in paths if path[0] != "lightning_shard" for part in path], set()
        elif isinstance(node, ast.Attribute):
            names, permitted = [node.attr], ours if is_self(node.value) else permitted
        elif isinstance(node, ast.Subscript):
            names = [leading_text(node.slice)]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in BY_NAME:
            names = list(map(leading_text, node.args[:2]))
        yield from ((node.lineno, name) for name in names if is_private(name) and name not in permitted)


def lies_in(file, places):
    return any(file.is_relative_to(PACKAGE / place) for place in places)


def test_private_names_stay_in_compat():
    assert all((PACKAGE / place).exists() for place in EXEMPT)
    trees = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py") if not lies_in(file, EXEMPT)}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    # What a strategy inherits is its own, and the loss scale's state has GradScaler's keys.
    ours |= {*vars(DDPStrategy()), "_layer_sync", "_growth_tracker"}
    found = [
        f"{file.relative_to(PACKAGE)}:{line}: {name}"
        for file, tree in trees.items()
        for line, name in private_uses(tree, ours)
    ]
    assert not found, "Move these into lightning_shard/_compat/, with a test:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm as Norm",
        "torch._C.Generator",
        "tensor._version",
        "module.child._parameters['weight']",
        "self._buffers",
        "getattr(module, '_no_split_modules', None)",
        "getattr(module, f'_keys_{kind}')",
        "vars(module)['_modules']",
        "vars(module).pop('_is_hf_initialized')",
    ],
)
def test_the_scan_finds(source):
    assert len(list(private_uses(ast.parse(source), ours={"_version", "_mine"}))) == 1


def test_the_scan_passes_our_own_names():
    source = "from lightning_shard._compat import a; self._version; b._mine; b._replace(); torch._foreach_add_"
    assert not list(private_uses(ast.parse(source), ours={"_version", "_mine"}))
