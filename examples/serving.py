"""A serving loop that answers the request after a bad one. Unguarded on a GPU, every later request would fail too."""

import torch
from torch import nn

import torchguard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REQUESTS = [[4, 8, 15], [16, 23, 4200], [42, 7]]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(1000, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, ids):
        return self.head(self.tokens(ids).mean(0))


@torchguard.guard()
@torch.no_grad()
def answer(model, ids):
    try:
        return 200, f"class {model(torch.tensor(ids, device=DEVICE)).argmax().item()}"
    except torchguard.InvalidInputError as error:
        # The full message names source files, so it belongs in the log and not in the reply.
        return 400, f"token {error.value} at position {error.position[0]} is not in the vocabulary"


if __name__ == "__main__":
    model = Classifier().to(DEVICE)
    for request in REQUESTS:
        print(*answer(model, request))
