"""The manual is checked against the code."""

import ast
import inspect
import re
import shlex
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

import lightning_shard
from lightning_shard.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "benchmarks/README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def test_the_readmes_lines_run(capsys):
    """test_manual_code.py trains with the same change."""
    page = (ROOT / "README.md").read_text()
    added = re.findall(r"^\+(.*\n)", page, re.MULTILINE)
    exec("".join(added), names := {"Trainer": lambda **options: Trainer(accelerator="cpu", **options)})
    assert (names["trainer"].strategy.stage, names["trainer"].strategy.dtype) == (2, "bf16")
    assert not main(shlex.split(re.search(r"`lightning-shard (plan .*?)`", page)[1]))
    assert "Recommended: stage" in capsys.readouterr().out


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    ("command", "page"),
    [("plan", "large-models"), ("inspect", "checkpoints"), ("export", "checkpoints"), ("convert", "checkpoints")],
)
def test_every_flag_is_described(command, page, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"\[(--[\w-]+)", capsys.readouterr().out))
    assert flags and flags <= set(re.findall(r"--[\w-]+", (ROOT / f"docs/{page}.md").read_text()))


def test_every_statistic_is_described():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    assert [key for key in lightning_shard.StepStatistics().read("") if f"`{key}`" not in page] == []


def test_the_files_that_contributors_are_sent_to_exist():
    pages = (ROOT / "docs/architecture.md").read_text() + (ROOT / "docs/contributing.md").read_text()
    files = [file for folder in ("lightning_shard", "tests") for file in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", pages))
    assert named and {name for name in named if not any(file.match(name) for file in files)} == set()


def test_every_cited_note_exists():
    source = "\n".join(file.read_text() for file in (ROOT / "lightning_shard").rglob("*.py"))
    cited = set(re.findall(r"Note \[(.*?)\]", source))
    assert cited and cited == set(re.findall(r"^Note \[(.*)\]$", source, re.MULTILINE))


def test_the_make_commands_exist():
    named = {target for page in PAGES for target in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.MULTILINE)}
    assert named and named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_the_reference_has_every_name_and_argument():
    page = (ROOT / "docs/api.md").read_text()
    classes = (lightning_shard.GroupShardedStrategy, lightning_shard.GroupShardedPrecision)
    for name in (*lightning_shard.__all__, *(name for cls in classes for name in inspect.signature(cls).parameters)):
        assert re.search(rf"(`|# ){name}\b", page), name


def source_nodes():
    return [node for file in (ROOT / "lightning_shard").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]


def texts_in(nodes):
    """Their strings, without the docstrings."""
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return "\n".join(node.value for node in constants if isinstance(node.value, str))


def test_the_listed_errors_exist():
    section = (ROOT / "docs/troubleshooting.md").read_text().partition("## Errors")[2]
    listed = re.findall(r'"(.*?)"', section)
    texts = texts_in(source_nodes())
    assert len(listed) > 5 and [words for words in listed if words not in texts] == []
