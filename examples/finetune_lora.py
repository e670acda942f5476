"""Trains a LoRA adapter at stage 3, where the frozen base model is sharded too. It takes finetune_lm.py's options.

python examples/finetune_lora.py
python examples/finetune_lora.py --model.lora_rank=16 --data.text=notes.txt
"""

from pathlib import Path

from finetune_lm import FineTuneCLI, LanguageModel
from peft import LoraConfig, get_peft_model
from text_files import run_script

from lightning_shard import full_state_dict


class LoraModel(LanguageModel):
    """A frozen language model with an adapter on each linear layer.

    Args:
        lora_rank: The width of an adapter.
    """

    def __init__(self, lora_rank: int = 8, lr: float = 1e-3, **kwargs):
        super().__init__(lr=lr, **kwargs)
        self.lora_rank = lora_rank

    def build_model(self):
        config = LoraConfig(task_type="CAUSAL_LM", r=self.lora_rank, target_modules="all-linear")
        return get_peft_model(super().build_model(), config)


def main():
    cli = FineTuneCLI(
        LoraModel,
        "finetune_lora",
        strategy="group_sharded_bf16_stage_3",
        limit_train_batches=10,
        enable_checkpointing=False,
    )
    cli.fine_tune()
    model = cli.model.model
    folder, weights = Path(cli.trainer.log_dir, "adapter"), full_state_dict(model)  # every rank takes part in both
    if cli.trainer.is_global_zero:
        model.save_pretrained(folder, state_dict=weights)
        print(f"Saved to {folder}")


if __name__ == "__main__":
    run_script(main)
