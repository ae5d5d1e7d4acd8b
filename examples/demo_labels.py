"""Part 1 of `make demo`: bad labels, on the CPU."""

import itertools
import logging
import shutil
import sys
import textwrap

import torch
from torch import nn

import torchguard

CLASSES, FEATURES, STEPS = 20, 32, 60


class Model(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU())
        self.fc = nn.Linear(64, outputs)

    def forward(self, inputs):
        return self.fc(self.body(inputs))


def batches():
    """Points scattered around one centre for each class."""
    torch.manual_seed(0)
    centres = torch.randn(CLASSES, FEATURES)
    while True:
        labels = torch.randint(CLASSES, (64,))
        yield centres[labels] + torch.randn(64, FEATURES), labels


def train_step(model, inputs, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


def error_from(model):
    try:
        train_step(model, *next(batches()))
    except (IndexError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def print_side_by_side(left, right):
    widths = 28, max(shutil.get_terminal_size((120, 24)).columns - 32, 40)
    columns = [
        [row for line in text.splitlines() for row in textwrap.wrap(line, width, subsequent_indent="    ")]
        for text, width in zip((left, right), widths)
    ]
    for left_row, right_row in itertools.zip_longest(*columns, fillvalue=""):
        print(f"{left_row:<{widths[0]}} | {right_row}")


def main():
    print(f"1. A model with 12 outputs meets labels that run to {CLASSES - 1}, on the CPU.\n")
    narrow = Model(outputs=12)
    plain = error_from(narrow)
    with torchguard.guard():
        guarded = error_from(narrow)
    print_side_by_side(f"PLAIN TORCH\n{plain}", f"WITH TORCHGUARD\n{guarded}")

    print(f"\n2. With {CLASSES} outputs it trains. One sample has a corrupt label, and the loop skips its batch.\n")
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    data = [sample for batch in itertools.islice(batches(), STEPS + 1) for sample in zip(*batch)]
    data[1603] = data[1603][0], torch.tensor(9999)
    model, report, skip = Model(outputs=CLASSES), torchguard.enable(), torchguard.skipping()
    for step, (inputs, labels) in enumerate(torch.utils.data.DataLoader(data, batch_size=64)):
        with skip:
            loss = train_step(model, inputs, labels)
        if step % 15 == 0:
            print(f"step {step:>2}  loss {loss:.3f}")
    print(f"\n{report}\n")

    print("3. With seven strays, one scan finds them all, and they can be dropped.\n")
    for row in (12, 480, 481, 2050, 3001, 3900):
        data[row] = data[row][0], torch.tensor(-1)

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    found = torchguard.scan(torch.utils.data.DataLoader(data, batch_size=64), loss_of)
    clean = torch.utils.data.Subset(data, sorted(set(range(len(data))) - set(found.samples)))
    print(f"{found}\n\nWithout found.samples, {len(clean):,} of {len(data):,} rows are left.\n")


if __name__ == "__main__":
    main()
