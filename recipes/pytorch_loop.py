"""Your own PyTorch loop as a member: cached, seeded, stopped at its best epoch, and blended."""

from pathlib import Path

import torch
from lightgbm import LGBMClassifier
from torch import nn

from kstack import BestWeights, Model, Stack

DATA = Path(__file__).parent.parent / "data"


def network(fold, width=64, device="auto"):
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    mean, std = fold.X.mean(), fold.X.std() + 1e-6

    def as_tensor(X):
        return torch.tensor(((X - mean) / std).clip(-5, 5).to_numpy("float32"), device=device)

    X, y = as_tensor(fold.X), torch.tensor(fold.y, dtype=torch.float32, device=device)
    net = nn.Sequential(
        nn.Linear(X.shape[1], width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 1)
    )
    optimizer = torch.optim.AdamW(net.to(device).parameters(), lr=3e-3)

    @torch.no_grad()
    def predict(X):
        return net.eval()(as_tensor(X)).sigmoid().cpu().numpy()

    for _ in range(100):
        for rows in torch.randperm(len(X)).split(128):
            optimizer.zero_grad()
            logits = net.train()(X[rows]).squeeze(1)
            nn.functional.binary_cross_entropy_with_logits(logits, y[rows]).backward()
            optimizer.step()
        yield predict  # kstack scores each epoch, and keeps a copy of the best.


stack = Stack.from_folder(DATA / "adult", metric="auc")
stack.add_level(
    {
        "network": Model(network, encode="onehot", early_stopping=5),
        "lgbm": Model(LGBMClassifier(n_estimators=1000, num_leaves=8), early_stopping=30),
    }
)
stack.add_level({"blend": BestWeights()})
print(stack.run().leaderboard())
stack.write_submission()
