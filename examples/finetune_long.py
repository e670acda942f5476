"""Fine-tunes on long documents, with two ranks to a sequence and no logits held. It takes finetune_lm.py's options.

python examples/finetune_long.py
python examples/finetune_long.py --model.name=Qwen/Qwen3-0.6B --data.text=books/ --data.block_size=32768 \\
    --trainer.devices=8 --trainer.strategy.context_parallel_size=4
"""

from finetune_lm import FineTuneCLI, LanguageModel
from text_files import run_script

import lightning_shard

STRATEGY = {
    "stage": 3,
    "dtype": "bf16",
    "activation_checkpointing": ["GradientCheckpointingLayer"],  # the base class of transformers' layers
    "activation_offload": True,
    "context_parallel_size": 2,
}


class LongModel(LanguageModel):
    """A causal language model whose loss is computed in chunks.

    Args:
        name: A model on the Hugging Face hub, or a folder. context_parallel_size must divide its attention heads.
    """

    def __init__(self, name: str = "distilbert/distilgpt2", **kwargs):
        super().__init__(name=name, **kwargs)

    def build_model(self):
        return lightning_shard.chunk_loss(super().build_model())

    def test_step(self, tokens):
        self.log("loss", self.model(tokens, labels=tokens, use_cache=False).loss, sync_dist=True)

    def on_test_epoch_end(self):
        self.log("perplexity", self.trainer.callback_metrics["loss"].exp(), sync_dist=True)


class LongCLI(FineTuneCLI):
    def add_arguments_to_parser(self, parser):
        super().add_arguments_to_parser(parser)
        parser.set_defaults({"data.block_size": 1024, "data.held_out": 2})


def main():
    strategy = {"class_path": "lightning_shard.GroupShardedStrategy", "init_args": STRATEGY}
    LongCLI(
        LongModel, "finetune_long", strategy=strategy, limit_train_batches=10, enable_checkpointing=False
    ).fine_tune()


if __name__ == "__main__":
    run_script(main)
