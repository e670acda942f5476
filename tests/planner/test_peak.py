"""The planned peak against the live tensors of real ranks."""

import dataclasses

import pytest
import torch
from torch import nn

from benchmarks.gpu_checks import planned_peaks
from benchmarks.gpu_checks.planned_peaks import ON_CPU, TOLERANCE, measured_peak, planned_peak
from tests import ranks
from tests.marks import slow_except

CPU = torch.device("cpu")
# Several buckets and units, as a large model has.
LAYOUT = {"bucket_size": 2**17}
UNITS = {"persist_below": 2**12}


def with_lora(build):
    import peft

    return peft.get_peft_model(build().bfloat16(), peft.LoraConfig(r=8, target_modules="all-linear"))


class Recurrent(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.embed = nn.Embedding(512, width)
        self.lstm = nn.LSTM(width, hidden, 2, batch_first=True)
        self.head = nn.Linear(hidden, 512)

    def forward(self, ids):
        logits = self.head(self.lstm(self.embed(ids))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


def lstm(width, hidden):
    def batch(rank):
        return torch.randint(512, (8, 64))

    return planned_peaks.Case(lambda: Recurrent(width, hidden), batch, lambda model, ids: model(ids), "LSTM")


CASES = {
    **ON_CPU,
    "LSTM": lstm(128, 128),
    "narrowing LSTM": lstm(512, 128),
    "short GPT": planned_peaks.gpt(4, 128, 4096, 1, 16),
    "LoRA": dataclasses.replace(ON_CPU["Llama"], build=lambda: with_lora(ON_CPU["Llama"].build)),
}


def peaks(name, options):
    options = {**LAYOUT, **(UNITS if options["stage"] == 3 else {}), **options}
    if name == "LSTM" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        options["dtype"] = "fp32"  # on this processor torch's own LSTM raises under autocast
    return planned_peak(CASES[name], CPU, **options), measured_peak(CASES[name], CPU, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    slow_except(
        [("GPT", {"stage": 1}), ("Llama", {"stage": 3}), ("convolutional", {"stage": 2}), ("LSTM", {"stage": 3})],
        [
            *((name, {"stage": stage}) for name in ON_CPU for stage in (1, 2, 3)),
            ("Llama", {"stage": 3, "activation_checkpointing": ["LlamaDecoderLayer"], "state_dtype": "int8"}),
            ("GPT", {"stage": 1, "accumulate_grad_batches": 2, "dtype": "fp32"}),
            ("short GPT", {"stage": 3}),  # its peak is at the end of backward, where the tied embedding is sent
            ("short GPT", {"stage": 3, "dtype": "fp32"}),
            ("short GPT", {"stage": 1}),
            ("short GPT", {"stage": 3, "dtype": "fp32"}),
            ("short GPT", {"stage": 1}),
            ("LoRA", {"stage": 3}),
            ("LSTM", {"stage": 3}),
            ("narrowing LSTM", {"stage": 2, "dtype": "fp32"}),
        ],
    ),
    ids=str,
)
def test_the_planned_peak_is_the_measured_one(name, options):
    planned, measured = ranks.run(2, peaks, name, options)[0]
    assert planned == pytest.approx(measured, rel=TOLERANCE)
