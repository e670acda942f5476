"""The planned peak against the live tensors of real ranks."""

import dataclasses

import pytest
import torch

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


CASES = {
    **ON_CPU,
    "short GPT": planned_peaks.gpt(4, 128, 4096, 1, 16),
    "LoRA": dataclasses.replace(ON_CPU["Llama"], build=lambda: with_lora(ON_CPU["Llama"].build)),
}


def peaks(name, options):
    options = {**LAYOUT, **(UNITS if options["stage"] == 3 else {}), **options}
    return planned_peak(CASES[name], CPU, **options), measured_peak(CASES[name], CPU, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    slow_except(
        [("GPT", {"stage": 1}), ("Llama", {"stage": 3}), ("convolutional", {"stage": 2})],
        [
            *((name, {"stage": stage}) for name in ON_CPU for stage in (1, 2, 3)),
            ("Llama", {"stage": 3, "activation_checkpointing": ["LlamaDecoderLayer"], "state_dtype": "int8"}),
            ("GPT", {"stage": 1, "accumulate_grad_batches": 2, "dtype": "fp32"}),
            ("short GPT", {"stage": 3}),  # its peak is at the end of backward, where the tied embedding is sent
            ("LoRA", {"stage": 3}),
        ],
    ),
    ids=str,
)
def test_the_planned_peak_is_the_measured_one(name, options):
    planned, measured = ranks.run(2, peaks, name, options)[0]
    assert planned == pytest.approx(measured, rel=TOLERANCE)
