"""The data, the network and the length of training that the recipes share."""

import os

import torch
from sklearn.datasets import load_digits

STEPS = int(os.environ.get("STEPS", "200"))


def dataset():
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    return [{"images": image, "labels": label} for image, label in zip(images, labels, strict=True)]


def network():
    return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
