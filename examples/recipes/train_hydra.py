"""The Lightning program, configured by Hydra."""

import hydra
from hydra.core.config_store import ConfigStore
from train_lightning import train

ConfigStore.instance().store("config", {"ckpt_path": None})


@hydra.main(config_name="config", version_base="1.3")
def main(config):
    train(config.ckpt_path)


if __name__ == "__main__":
    main()
