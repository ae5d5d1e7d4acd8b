"""The docs' snippets for Trainer and Lightning, run as they stand."""

import lightning
import pytest
import torch
import transformers

import torchguard

from ..project.test_docs import blocks
from ..support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")

TRAINER, LIGHTNING = blocks(ROOT / "docs" / "bad-data.md", "py")[:2]
BAD_ROW = 21


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    """Both trainers write checkpoints into the working directory."""
    monkeypatch.chdir(tmp_path)


def labels_with(label):
    return [label if row == BAD_ROW else row % 3 for row in range(40)]


def run_trainer(label):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, num_labels=3, **sizes))
    dataset = [{"input_ids": torch.randint(50, (8,)), "labels": value} for value in labels_with(label)]
    exec(TRAINER, {**globals(), "model": model, "dataset": dataset})


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 3)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.head(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def run_lightning(label):
    dataset = [(torch.randn(4), value) for value in labels_with(label)]
    exec(
        LIGHTNING, {**globals(), "model": Classifier(), "loader": torch.utils.data.DataLoader(dataset, 8, shuffle=True)}
    )


@pytest.mark.parametrize("run", [run_trainer, run_lightning])
def test_the_snippet_trains_on_good_data_and_names_a_bad_sample(run):
    run(label=2)
    torchguard.uninstall()
    with pytest.raises(torchguard.InvalidInputError) as caught:
        run(label=7)
    assert (caught.value.value, caught.value.samples) == (7, (BAD_ROW,))
