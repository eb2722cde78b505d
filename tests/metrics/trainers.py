"""Real trainers on a tiny problem. Each prints to NAME.log, and leaves its own figures in NAME.json."""

import json
import os

import torch

torch.manual_seed(0)
DATA = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(32, 3)]
EPOCHS = 3


def with_tqdm():
    from tqdm import tqdm

    losses = []
    for epoch in range(EPOCHS):
        with tqdm(range(4), desc=f"Epoch {epoch}", mininterval=0) as bar:
            for step in bar:
                losses.append(round(1 / (4 * epoch + step + 1), 3))
                bar.set_postfix(loss=losses[-1], lr=1e-5)
    return {"loss": losses}


def with_lightning(bar, name):
    import lightning

    seen = {"val_loss": [], "train/loss": []}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def measure(self, batch, name):
            loss = torch.nn.functional.mse_loss(self.layer(batch["x"]), batch["labels"])
            self.log(name, loss, prog_bar=True, batch_size=8)
            if not self.trainer.sanity_checking:
                seen.setdefault(name, []).append(loss.item())
            return loss

        def training_step(self, batch):
            return self.measure(batch, "train/loss")

        def validation_step(self, batch):
            self.measure(batch, "val_loss")
            self.log("val_acc", 0.5, prog_bar=True, batch_size=8)  # as of a model that does not learn

        def on_validation_epoch_end(self):
            if self.current_epoch == 1:
                self.print("This draws the bar again, with the old values.")

        def test_step(self, batch):
            self.measure(batch, "test_loss")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    logger = lightning.pytorch.loggers.CSVLogger(".", name)
    callbacks = [getattr(lightning.pytorch.callbacks, bar)()]
    trainer = lightning.Trainer(max_epochs=EPOCHS, logger=logger, callbacks=callbacks, log_every_n_steps=1)
    model, held_out = Model(), torch.utils.data.DataLoader(DATA[:8], 8)
    trainer.fit(model, torch.utils.data.DataLoader(DATA, 8), held_out)
    trainer.test(model, held_out)
    return seen


def with_trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}

    when = {"logging_steps": 2, "eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": EPOCHS}
    arguments = TrainingArguments("out", learning_rate=0.05, report_to=[], use_cpu=True, **when)
    trainer = Trainer(Model(3, 1), arguments, train_dataset=DATA, eval_dataset=DATA[:8])
    trainer.train()
    return {name: [row[name] for row in trainer.state.log_history if name in row] for name in ("loss", "eval_loss")}


def record(name, train, *arguments):
    with open(f"{name}.log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    truth = train(*arguments)
    with open(f"{name}.json", "w") as file:
        json.dump(truth, file)


if __name__ == "__main__":
    record("tqdm", with_tqdm)
    record("lightning", with_lightning, "TQDMProgressBar", "lightning")
    record("rich", with_lightning, "RichProgressBar", "rich")
    record("trainer", with_trainer)
