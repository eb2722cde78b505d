"""An ordinary Lightning program. It knows nothing of offsite."""

import argparse

import digits
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = digits.network()

    def on_train_start(self):
        print(f"starting at step {self.global_step}")

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch["images"]), batch["labels"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.003)


def train(ckpt_path):
    saver = ModelCheckpoint("outputs", every_n_train_steps=20)
    trainer = lightning.Trainer(max_steps=digits.STEPS, callbacks=[saver], logger=False, enable_progress_bar=False)
    trainer.fit(Classifier(), torch.utils.data.DataLoader(digits.dataset(), 64), ckpt_path=ckpt_path)
    print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--ckpt_path")
    train(parser.parse_args().ckpt_path)
