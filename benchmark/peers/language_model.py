"""A small neural language model that predicts the next character of the text in letters.bin."""

import argparse

import numpy as np

REPORTS, STEPS, BATCH, CONTEXT, EMBEDDING = 50, 320, 64, 4, 16

parser = argparse.ArgumentParser()
for option, kind in {"lr": float, "decay": float, "momentum": float, "width": int, "init": int}.items():
    parser.add_argument(f"--{option}", type=kind, required=True)
settings = parser.parse_args()

text = np.fromfile("letters.bin", np.uint8)
windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
train, validation = windows[: len(windows) * 9 // 10], windows[len(windows) * 9 // 10 :: 20]

random, letters = np.random.default_rng(settings.init), int(text.max()) + 1
shapes = [(letters, EMBEDDING), (CONTEXT * EMBEDDING, settings.width), (settings.width, letters)]
weights = [(random.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for shape in shapes]
means, squares = ([np.zeros_like(each) for each in weights] for _ in range(2))
one_hot = np.eye(letters, dtype=np.float32)


def forward(batch):
    inputs = weights[0][batch[:, :-1]].reshape(len(batch), -1)
    hidden = np.maximum(inputs @ weights[1], 0)
    logits = hidden @ weights[2]
    logits -= logits.max(1, keepdims=True)
    return inputs, hidden, logits - np.log(np.exp(logits).sum(1, keepdims=True))


def gradients(batch):
    inputs, hidden, log_chances = forward(batch)
    at_logits = (np.exp(log_chances) - one_hot[batch[:, -1]]) / len(batch)
    at_hidden = at_logits @ weights[2].T * (hidden > 0)
    at_letters = one_hot[batch[:, :-1].ravel()].T @ (at_hidden @ weights[1].T).reshape(-1, EMBEDDING)
    return at_letters, inputs.T @ at_hidden, hidden.T @ at_logits


# AdamW, with a learning rate that falls in a line.
for step in range(1, REPORTS * STEPS + 1):
    lr = settings.lr * (1 - step / (REPORTS * STEPS + 1))
    corrected = lr * (1 - 0.999**step) ** 0.5 / (1 - settings.momentum**step)
    found = gradients(train[random.integers(len(train), size=BATCH)])
    for weight, mean, square, gradient in zip(weights, means, squares, found, strict=True):
        gradient += 1e-12  # or the averages of unused weights become subnormal numbers, which are slow
        mean += (1 - settings.momentum) * (gradient - mean)
        square += 0.001 * (gradient * gradient - square)
        weight -= corrected * mean / (np.sqrt(square) + 1e-8) + lr * settings.decay * weight
    if step % STEPS == 0:
        loss = -forward(validation)[2][np.arange(len(validation)), validation[:, -1]].mean()
        print(f"step {step} val_loss={loss:.5f}")
