"""Trains a small mixture of experts from scratch, with its experts on two ranks. It takes finetune_lm.py's options.

python examples/train_experts.py
python examples/train_experts.py --model.experts=32 --trainer.devices=8 --trainer.strategy.expert_parallel_size=8
"""

from finetune_lm import FineTuneCLI, LanguageModel
from text_files import run_script
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import lightning_shard

STRATEGY = {"stage": 3, "dtype": "bf16", "expert_parallel_size": 2}


class ExpertModel(LanguageModel):
    """A small Qwen3-MoE. Only the tokenizer is taken from `name`.

    Args:
        experts: In each layer. A token goes to two of them.
        width: The hidden size.
    """

    def __init__(self, experts: int = 8, width: int = 128, lr: float = 2e-3, **kwargs):
        super().__init__(lr=lr, **kwargs)
        self.config = Qwen3MoeConfig(
            vocab_size=len(self.tokenizer),
            hidden_size=width,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            num_experts=experts,
            num_experts_per_tok=2,
            moe_intermediate_size=2 * width,
            output_router_logits=True,  # adds the loss that balances the experts
            tie_word_embeddings=True,
        )

    def build_model(self):
        return lightning_shard.chunk_loss(Qwen3MoeForCausalLM(self.config))


def main():
    strategy = {"class_path": "lightning_shard.GroupShardedStrategy", "init_args": STRATEGY}
    options = {"strategy": strategy, "limit_train_batches": 30, "enable_checkpointing": False}
    FineTuneCLI(ExpertModel, "train_experts", **options).fine_tune()


if __name__ == "__main__":
    run_script(main)
