import random
import re

import pytest
from transformers import pipeline

from tests.examples.scripts import run_example

pytestmark = pytest.mark.slow

LETTERS = {"NA": "abcdé", "007": "jklm", "7": "wxyz", "café": "0123"}


def test_it_learns_a_spreadsheets_file_and_saves_a_model_with_the_labels_as_written(tmp_path, tiny_bert):
    draw = random.Random(0)
    rows = [f"{''.join(draw.choices(letters, k=8))};{label}" for label, letters in LETTERS.items() for _ in range(35)]
    (tmp_path / "rows.csv").write_bytes("\r\n".join(["Text;Label", "", *rows, ";"]).encode("utf-8-sig"))
    tiny = [f"--model.name={tiny_bert}", "--model.lr=5e-2", "--model.head_lr=0.2"]
    defaults = [*tiny, "--data.max_tokens=16", "--trainer.max_epochs=1", "--trainer.limit_train_batches=2"]
    printed, on_defaults = run_example(
        "classify_text", tmp_path, [*tiny, "--data.file=rows.csv", "--trainer.max_epochs=6"], defaults
    )
    assert "Rows: {'007': 35, '7': 35, 'NA': 35, 'caf\\xe9': 35}" in printed
    assert "On 28 held-out rows: accuracy 1.000, F1 1.000" in printed
    classify = pipeline("text-classification", str(tmp_path / "outputs/classify_text/version_0/model"), device="cpu")
    assert [answer["label"] for answer in classify(["abcdabcd", "jklmjklm", "wxyzwxyz", "01230123"])] == list(LETTERS)
    assert re.search(r"Rows: \{'inspect': \d+, 'ipaddress': \d+, 'logging': \d+, 'mailbox': \d+\}", on_defaults)
