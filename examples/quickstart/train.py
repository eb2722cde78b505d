"""Train a small neural network to read the handwritten digits that scikit-learn ships."""

import argparse
import json
import os
import pickle
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--lr", type=float, default=0.003)
args = parser.parse_args()

images, labels = load_digits(return_X_y=True)
train_images, test_images, train_labels, test_labels = train_test_split(images / 16, labels, random_state=0)

model = MLPClassifier(hidden_layer_sizes=[64], batch_size=32, learning_rate_init=args.lr, random_state=0)
for epoch in range(1, args.epochs + 1):
    model.partial_fit(train_images, train_labels, classes=range(10))
    accuracy = model.score(test_images, test_labels)
    print(f"epoch {epoch} loss={model.loss_:.4f} accuracy={accuracy:.4f}")

output = Path(os.environ.get("OFFSITE_OUTPUT_DIR", "outputs"))
output.mkdir(parents=True, exist_ok=True)
(output / "model.pkl").write_bytes(pickle.dumps(model))
(output / "metrics.json").write_text(json.dumps({"loss": model.loss_, "accuracy": accuracy}) + "\n")
