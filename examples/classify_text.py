"""Trains a text classifier with LAMB, and reports its accuracy and F1 on a held-out fifth of the rows.

python examples/classify_text.py
python examples/classify_text.py --data.file=reviews.csv --data.label_column=stars
"""

import random
from collections import Counter
from pathlib import Path

import lightning as L
import torch
from labelled_text import read_labelled, standard_library_docstrings
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import disable_possible_user_warnings
from text_files import InputError, run_script
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_shard import DistributedFusedLamb, save_pretrained


class Classifier(L.LightningModule):
    """A pretrained encoder with a new head.

    Args:
        labels: The names of the classes.
        name: A model on the Hugging Face hub, or a folder.
        lr: LAMB's rate for the encoder: the share of its norm by which a tensor moves in a step.
        head_lr: LAMB's rate for the head, which starts from random weights.
    """

    def __init__(
        self,
        labels: list[str],
        name: str = "distilbert/distilbert-base-uncased",
        lr: float = 2e-3,
        head_lr: float = 2e-2,
    ):
        super().__init__()
        self.lr, self.head_lr = lr, head_lr
        self.model = AutoModelForSequenceClassification.from_pretrained(
            name,
            dtype=torch.float32,
            id2label=dict(enumerate(labels)),
            label2id={label: index for index, label in enumerate(labels)},
        ).train()
        self.metrics = MetricCollection(
            {"accuracy": MulticlassAccuracy(len(labels), average="micro"), "f1": MulticlassF1Score(len(labels))}
        )

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.metrics.update(self.model(**batch).logits.float(), batch["labels"])
        self.log_dict(self.metrics, prog_bar=True, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        encoder = set(self.model.base_model.parameters())
        groups = [
            {"params": [parameter for parameter in self.parameters() if parameter in encoder], "lr": self.lr},
            {"params": [parameter for parameter in self.parameters() if parameter not in encoder], "lr": self.head_lr},
        ]
        optimizer = DistributedFusedLamb(groups, max_grad_norm=1.0)
        decay = torch.optim.lr_scheduler.PolynomialLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


class LabelledData(L.LightningDataModule):
    """Texts with one label each.

    Args:
        tokenizer: The model whose tokenizer to use.
        file: A CSV or JSON Lines file. The default is standard-library docstrings, labelled with their module's name.
        text_column: The column or key of the texts.
        label_column: The column or key of the labels.
        encoding: The encoding of a file that is not UTF-8 and has no byte-order mark.
        max_tokens: Longer texts are cut here.
        batch_size: Rows that a rank takes at once.
    """

    def __init__(
        self,
        tokenizer: str,
        file: str | None = None,
        text_column: str = "text",
        label_column: str = "label",
        encoding: str | None = None,
        max_tokens: int = 128,
        batch_size: int = 8,
    ):
        super().__init__()
        self.max_tokens, self.batch_size = max_tokens, batch_size
        self.rows = read_labelled(file, text_column, label_column, encoding) if file else standard_library_docstrings()
        self.labels = sorted({label for _, label in self.rows})
        if len(self.labels) < 2:
            raise InputError(f"A classifier needs two labels or more, but {file} has {self.labels or 'no rows'}.")
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer)

    def setup(self, stage):
        rows = random.Random(0).sample(self.rows, len(self.rows))
        seen, held_out = Counter(), []
        for index, (_, label) in enumerate(rows):
            seen[label] += 1
            if seen[label] % 5 == 0:
                held_out.append(index)
        # An equal number for each rank: the sampler would fill a gap with rows that then count twice.
        ranks = self.trainer.world_size
        held_out = set(held_out[: len(held_out) // ranks * ranks])
        if not held_out:
            raise InputError(f"Too few rows: every fifth of each label is held out, and {ranks} ranks need one each.")
        self.train = [row for index, row in enumerate(rows) if index not in held_out]
        self.validation = [row for index, row in enumerate(rows) if index in held_out]

    def collate(self, rows):
        texts, labels = zip(*rows, strict=True)
        batch = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        return {**batch, "labels": torch.tensor([self.labels.index(label) for label in labels])}

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.validation, self.batch_size, collate_fn=self.collate)


class ClassifierCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.tokenizer")
        parser.link_arguments("data.labels", "model.labels", apply_on="instantiate")


def main():
    defaults = {
        "strategy": "group_sharded_bf16",
        "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        "devices": torch.cuda.device_count() or 2,
        "max_epochs": 2,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "log_every_n_steps": 1,
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "outputs", "name": "classify_text"}},
    }
    cli = ClassifierCLI(Classifier, LabelledData, trainer_defaults=defaults, seed_everything_default=0, run=False)
    trainer, model, data = cli.trainer, cli.model.model, cli.datamodule
    disable_possible_user_warnings()
    trainer.fit(cli.model, data)
    folder = Path(trainer.log_dir, "model")  # every rank takes part in finding log_dir
    save_pretrained(model, folder)
    if trainer.is_global_zero:
        data.tokenizer.save_pretrained(folder)
        print(f"Rows: {dict(sorted(Counter(label for _, label in data.rows).items()))}")
        if "f1" in (scores := trainer.callback_metrics):
            print(f"On {len(data.validation)} held-out rows: accuracy {scores['accuracy']:.3f}, F1 {scores['f1']:.3f}")
        print(f"Saved to {folder}")


if __name__ == "__main__":
    run_script(main)
