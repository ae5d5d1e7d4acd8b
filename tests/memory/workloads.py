"""Models that need no other library."""

import torch
from torch import nn

from .scenes import Workload


def padded(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def padded_images(samples):
    return padded([sample.transpose(0, 1) for sample in samples]).transpose(1, 2).contiguous()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8000, 1024)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(8))
        self.head = nn.Linear(1024, 1000)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(1024, 1024, 3, padding=1), nn.BatchNorm2d(1024), nn.ReLU()) for _ in range(12)]
    return nn.Sequential(nn.Conv2d(3, 1024, 4, 4), *blocks)


def call(model, batch):
    return model(batch)


WORKLOADS = {
    "encoder": Workload(Encoder, lambda length: torch.zeros(128 * length, dtype=torch.long), call, 64, padded),
    "convolutions": Workload(convolutions, lambda length: torch.zeros(3, 128 * length, 128), call, 32, padded_images),
}
