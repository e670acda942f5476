"""Trains a LoRA adapter at stage 3, where the frozen base model is sharded too. It takes finetune_lm.py's options.

python examples/finetune_lora.py
python examples/finetune_lora.py --model.lora_rank=16 --data.text=notes.txt
python examples/finetune_lora.py --model.load_in_4bit=true    # QLoRA: needs bitsandbytes
"""

from pathlib import Path

import torch
from finetune_lm import FineTuneCLI, LanguageModel
from peft import LoraConfig, get_peft_model
from text_files import run_script
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lightning_shard import save_pretrained


class LoraModel(LanguageModel):
    """A frozen language model with an adapter on each linear layer.

    Args:
        lora_rank: The width of an adapter.
        load_in_4bit: Quantise the base model to NF4 with bitsandbytes (QLoRA).
    """

    def __init__(self, lora_rank: int = 8, lr: float = 1e-3, load_in_4bit: bool = False, **kwargs):
        super().__init__(lr=lr, **kwargs)
        self.lora_rank, self.load_in_4bit = lora_rank, load_in_4bit

    def build_model(self):
        config = LoraConfig(task_type="CAUSAL_LM", r=self.lora_rank, target_modules="all-linear")
        return get_peft_model(self.build_4bit_model() if self.load_in_4bit else super().build_model(), config)

    def build_4bit_model(self):
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        # On the host, so that no device ever holds more than its share.
        return AutoModelForCausalLM.from_pretrained(
            self.name, dtype=torch.float32, quantization_config=config, device_map="cpu"
        )


def main():
    cli = FineTuneCLI(
        LoraModel,
        "finetune_lora",
        strategy="group_sharded_bf16_stage_3",
        limit_train_batches=10,
        enable_checkpointing=False,
    )
    cli.fine_tune()
    folder = Path(cli.trainer.log_dir, "adapter")  # every rank takes part in finding log_dir
    save_pretrained(cli.model.model, folder)
    if cli.trainer.is_global_zero:
        print(f"Saved to {folder}")


if __name__ == "__main__":
    run_script(main)
