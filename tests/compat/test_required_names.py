"""On a torch that has moved a private name, the user is told so at once, and by name."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_shard import _compat, shard_optimizer
from lightning_shard._compat import required_names
from tests.training import Net, sgd


def private_paths(source):
    """The dotted names below `torch` that a file imports or uses, and that have a private part."""
    tree, roots = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            roots |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            roots |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    chains = [ast.unparse(node).split(".") for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = [[*roots[first].split("."), *rest] for first, *rest in chains if first in roots]
    for parts in [*used, *(path.split(".") for path in roots.values())]:
        is_private = any(part.startswith("_") and not part.startswith("__") for part in parts)
        is_optional = "mkldnn" in parts or "._cuda" in ".".join(parts)  # only some builds have and use them
        if parts[0] == "torch" and is_private and not is_optional and all(part.isidentifier() for part in parts):
            yield ".".join(parts)


def all_private_paths():
    found = {path for file in Path(_compat.__file__).parent.glob("*.py") for path in private_paths(file.read_text())}
    return {path for path in found if not any(other.startswith(path + ".") for other in found)}


def test_the_list_has_every_private_name_that_is_used():
    assert all_private_paths() <= set(required_names.PATHS)


@pytest.mark.parametrize(("owner", "name"), [(torch._C, "_will_engine_execute_node"), (torch._C, "_swap_tensor_impl")])
def test_set_up_names_what_has_moved_and_a_version_that_works(monkeypatch, owner, name):
    model = Net()
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=rf"needs torch\..*{name}, which torch .* does not have.*pip install"):
        shard_optimizer(model, sgd(model.parameters()))


@pytest.mark.slow
def test_so_does_the_import():
    script = "import torch, torch._dynamo; del torch._C._storage_address; import lightning_shard"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200).stderr
    assert "ImportError: lightning_shard needs torch._C._storage_address, which torch" in error
