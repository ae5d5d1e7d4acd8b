"""Part 2 of `make demo`: a NaN, traced to the op that made it, on the CPU."""

import torch
from torch import nn

import torchguard


class Distance(nn.Module):
    def forward(self, a, b):
        return (a - b).pow(2).sum(-1).sqrt()


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.distance = nn.Linear(8, 4), Distance()

    def forward(self, a, b):
        return self.distance(self.encoder(a), self.encoder(b)).mean()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 6):
        a, b = torch.randn(2, 16, 8)
        if step == 3:
            b[5] = a[5]  # a duplicate in the data
        optimizer.zero_grad()
        loss = model(a, b)
        loss.backward()
        optimizer.step()
    return loss.item()


def main():
    torch.manual_seed(0)
    print("4. At step 3, one pair in the batch is the same point twice.\n")
    print(f"plain torch: loss {train(Siamese())} after five steps, and no error.\n")
    model = Siamese()
    try:
        with torchguard.guard(finite="op"):
            train(model)
    except torchguard.NonFiniteError as error:
        print(f'With finite="op":\nNonFiniteError: {error}\n')
    print(f"The weights are {'finite' if model.encoder.weight.isfinite().all() else 'spoilt'}.\n")


if __name__ == "__main__":
    main()
