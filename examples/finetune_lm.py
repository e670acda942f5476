"""Fine-tunes a pretrained language model on text, and exports a folder that `from_pretrained` loads.

python examples/finetune_lm.py
python examples/finetune_lm.py --model.name=distilbert/distilgpt2 --data.text=notes.txt
python examples/finetune_lm.py --config=examples/configs/stage3_meta.yaml
"""

import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import disable_possible_user_warnings
from text_files import read_documents, run_script, token_blocks
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_shard  # also registers the strategy's names


class LanguageModel(L.LightningModule):
    """A causal language model.

    Args:
        name: A model on the Hugging Face hub, or a folder.
        lr: AdamW's learning rate, reached after five steps.
        meta_init: Let each rank load only its own part of the weights, if the strategy is ours.
        prompt: The start of the generated sample.
    """

    def __init__(
        self,
        name: str = "HuggingFaceTB/SmolLM2-135M",
        lr: float = 1e-4,
        meta_init: bool = True,
        prompt: str = 'The "with" statement',
    ):
        super().__init__()
        self.name, self.lr, self.meta_init, self.prompt = name, lr, meta_init, prompt
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.perplexity = Perplexity()
        self.model = None

    def configure_model(self):
        if self.model is None:  # Lightning calls this hook again for every fit and test
            self.model = self.build_model().train()

    def build_model(self):
        if self.meta_init and isinstance(self.trainer.strategy, lightning_shard.GroupShardedStrategy):
            return lightning_shard.from_pretrained(AutoModelForCausalLM, self.name, dtype=torch.float32)
        return AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)

    def training_step(self, tokens):
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def test_step(self, tokens):
        logits = self.model(tokens, use_cache=False).logits
        self.perplexity.update(logits[:, :-1].float(), tokens[:, 1:])
        self.log("perplexity", self.perplexity)

    def on_test_end(self):
        # Every rank generates: at stage 3 a forward pass needs the weights that the others hold.
        prompt = self.tokenizer(self.prompt, return_tensors="pt", return_token_type_ids=False).to(self.device)
        tokens = self.model.generate(
            **prompt, max_new_tokens=24, do_sample=False, pad_token_id=self.tokenizer.eos_token_id
        )
        self.sample = self.tokenizer.decode(tokens[0], skip_special_tokens=True)

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.lr)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


class TextData(L.LightningDataModule):
    """Text, cut into blocks of tokens.

    Args:
        tokenizer: The model whose tokenizer to use.
        text: A file, a folder or a list of them. The default is Python's language reference.
        encoding: The encoding of files that are not UTF-8 and have no byte-order mark.
        block_size: Tokens in a block.
        batch_size: Blocks that a rank takes at once.
        held_out: Blocks kept back to measure perplexity; best a multiple of the number of ranks.
    """

    def __init__(
        self,
        tokenizer: str,
        text: list[str] | str | None = None,
        encoding: str | None = None,
        block_size: int = 128,
        batch_size: int = 1,
        held_out: int = 16,
    ):
        super().__init__()
        self.batch_size = batch_size
        documents = read_documents(text, encoding)
        self.train, self.test = token_blocks(documents, AutoTokenizer.from_pretrained(tokenizer), block_size, held_out)

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.test, self.batch_size)


class TokenRate(L.Callback):
    """Counts the tokens of all ranks, and the time spent in training steps."""

    tokens, seconds = 0, 0.0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        outputs["loss"].item()  # waits for the device
        self.seconds += time.perf_counter() - self.start
        self.tokens += batch.numel() * trainer.distributed_sampler_kwargs["num_replicas"]


class FineTuneCLI(LightningCLI):
    def __init__(self, model_class, name, **trainer_defaults):
        self.rate = TokenRate()
        defaults = {
            "strategy": "group_sharded_bf16",
            "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
            "devices": torch.cuda.device_count() or 2,
            "max_epochs": 1,
            "gradient_clip_val": 1.0,
            "log_every_n_steps": 1,
            "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "outputs", "name": name}},
            "callbacks": [self.rate],
            **trainer_defaults,
        }
        super().__init__(model_class, TextData, trainer_defaults=defaults, seed_everything_default=0, run=False)

    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.tokenizer")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to resume from.")

    def fine_tune(self):
        """Tests, trains, tests again, and prints what changed."""
        trainer, model, data, checkpoint = self.trainer, self.model, self.datamodule, self.config.ckpt_path
        disable_possible_user_warnings()
        [before] = trainer.test(model, data, ckpt_path=checkpoint, verbose=False)
        sample_before = model.sample
        trainer.fit(model, data, ckpt_path=checkpoint)
        [after] = trainer.test(model, data, verbose=False)
        if trainer.is_global_zero:
            print(f"Held-out perplexity: {before['perplexity']:.2f} before, {after['perplexity']:.2f} after")
            if self.rate.tokens:
                print(f"Trained on {self.rate.tokens} tokens at {self.rate.tokens / self.rate.seconds:.0f} a second")
            print(f"Sample before: {sample_before!r}\nSample after:  {model.sample!r}")


def main():
    cli = FineTuneCLI(LanguageModel, "finetune_lm", limit_train_batches=30)
    cli.fine_tune()
    trainer, model = cli.trainer, cli.model
    folder = Path(trainer.log_dir, "model")  # every rank takes part in finding log_dir
    lightning_shard.save_pretrained(model.model, folder)
    if trainer.is_global_zero:
        model.tokenizer.save_pretrained(folder)
        if checkpoint := trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_path:
            print(f"Saved {checkpoint}")
        print(f"Exported to {folder}")


if __name__ == "__main__":
    run_script(main)
