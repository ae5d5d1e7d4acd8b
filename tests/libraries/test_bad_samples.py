"""Naming, scanning and skipping under real libraries. The recipes of docs/skipping.md run as they stand."""

import datasets
import lightning
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from torch_geometric import loader as graph_loader
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv, SAGEConv
from torchvision.transforms import v2

import torchguard
from torchguard.explain.notes import refusal_behind

from ..project.test_docs import blocks
from ..support import ROOT, refusal

pytestmark = pytest.mark.filterwarnings("ignore")

TRAINER_RECIPE, LIGHTNING_RECIPE = blocks(ROOT / "docs" / "skipping.md", "py")
SIZES = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def classify(labels):
    return F.cross_entropy(torch.zeros(len(labels), 3), labels)


def test_a_shuffled_dataset_of_the_datasets_library_gives_the_rows_own_id():
    rows = datasets.Dataset.from_list([{"id": at, "label": 7 * (at == 17)} for at in range(64)]).shuffle(seed=0)
    error = refusal(lambda: [classify(batch["label"]) for batch in DataLoader(rows, 8)])
    assert rows[error.samples[0]]["id"] == 17 and "(id 17)" in str(error) and "Dataset of 64 samples" in str(error)


def test_an_image_folder_gives_the_file(tmp_path):
    for name in "abcd":
        (tmp_path / name).mkdir()
        Image.new("RGB", (2, 2)).save(tmp_path / name / "only.png")
    loader = DataLoader(torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.ToTensor()), 4)
    path = f'(path "{tmp_path / "d" / "only.png"}")'
    assert path in str(refusal(lambda: [classify(labels) for _, labels in loader]))
    assert path in str(torchguard.scan(loader, lambda batch: classify(batch[1])))


def test_torchvisions_mixup_in_the_collate_function():
    mix = v2.MixUp(num_classes=3)
    data = [(torch.randn(3, 4, 4), 7 if at == 17 else at % 3) for at in range(64)]
    loader = DataLoader(data, 8, collate_fn=lambda rows: mix(*torch.utils.data.default_collate(rows)))
    assert refusal(list, loader).samples == torchguard.scan(loader, len).samples == (17,)


def test_roberta_past_its_positions():
    model = transformers.RobertaModel(transformers.RobertaConfig(max_position_embeddings=514, **SIZES))
    data = [torch.full((length,), 5) for length in (20, 514, 512, 513)]
    loader = DataLoader(data, 4, collate_fn=lambda ids: torch.nn.utils.rnn.pad_sequence(ids, True, 1))
    error = refusal(lambda: [model(ids) for ids in loader])
    assert error.samples == (1, 3) and "Truncate the input" in str(error)


@pytest.mark.parametrize("layer", [GCNConv, SAGEConv])
@pytest.mark.parametrize("guilty", [0, 3])
def test_a_graph_with_an_edge_past_its_last_node(layer, guilty):
    graphs = [Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1, 1], [1, 2, 1]])) for _ in range(4)]
    graphs[guilty].edge_index[0, 1] = 30 if guilty == 0 else 3
    with torchguard.guard(), pytest.raises((IndexError, RuntimeError, ValueError)) as caught:
        for batch in graph_loader.DataLoader(graphs, 4):
            layer(2, 2)(batch.x, batch.edge_index)
    assert refusal_behind(caught.value).samples == (guilty,)
    found = torchguard.scan(graph_loader.DataLoader(graphs, 4), lambda batch: layer(2, 2)(batch.x, batch.edge_index))
    assert found.samples == (guilty,)


def test_a_layer_that_has_cached_another_graph():
    layer = GCNConv(2, 2, cached=True)
    layer(torch.ones(6, 2), torch.tensor([[0, 5], [1, 4]]))
    with torchguard.guard(), pytest.raises((IndexError, RuntimeError, ValueError)) as caught:
        layer(torch.ones(3, 2), torch.tensor([[0], [1]]))
    said = str(refusal_behind(caught.value))
    assert "Set cached=False" in said and "renumber" not in said and "test_bad_samples.py" in said
    assert "_propagate_" not in said


def trainer_with(kind, folder, bad_rows, **options):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=3, **SIZES))
    rows = [{"input_ids": [1, 2, at], "labels": 7 if at in bad_rows else at % 3} for at in range(41)]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        str(folder), num_train_epochs=1, per_device_train_batch_size=4, **quiet, **options
    )
    return kind(model, arguments, train_dataset=datasets.Dataset.from_list(rows))


@pytest.mark.parametrize("workers", [0, 1])
def test_scanning_a_trainers_loader_changes_nothing_in_its_run(workers, tmp_path):
    def run(bad_rows, scans):
        torch.manual_seed(0)
        options = {"dataloader_drop_last": True, "dataloader_num_workers": workers}
        trainer = trainer_with(transformers.Trainer, tmp_path, bad_rows, **options)
        found = scans and torchguard.scan(trainer.get_train_dataloader(), lambda batch: trainer.model(**batch).loss)
        return found.samples if bad_rows else trainer.train().training_loss

    assert run(range(0, 41, 8), scans=True) == tuple(range(0, 41, 8))
    assert run((), scans=True) == run((), scans=False)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("scales", [False, True])
def test_the_recipe_for_trainer(accumulation, scales, tmp_path):
    names = {"torchguard": torchguard, "transformers": transformers}
    exec(TRAINER_RECIPE, names)
    trainer = trainer_with(names["SkippingTrainer"], tmp_path, [21], gradient_accumulation_steps=accumulation)
    if scales:  # as fp16 does on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    assert trainer.train().global_step == -(-11 // accumulation)
    assert (names["skip"].count, names["skip"].samples) == (1, (21,))
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_around_a_whole_train_the_error_is_raised(tmp_path):
    with pytest.raises(torchguard.InvalidInputError), torchguard.skipping():
        trainer_with(transformers.Trainer, tmp_path, [21]).train()


class MyModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 3)

    def training_step(self, batch, number):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        return loss + (logits * 0).sqrt().mean() if number == 1 else loss  # finite, but its gradient is not

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_recipe_for_lightning(accumulation):
    names = {"torchguard": torchguard, "MyModule": MyModule}
    exec(LIGHTNING_RECIPE, names)
    torchguard.enable(finite="step")
    data = [(torch.full((4,), float("nan") if at == 9 else 1.0), 7 * (at == 17)) for at in range(32)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", accumulate_grad_batches=accumulation, **quiet)
    model = names["SkippingModule"]()
    before = model.net.weight.clone()
    trainer.fit(model, DataLoader(data, 4))
    assert [names[block].count for block in ("skip", "skip_loss", "skip_gradients")] == [1, 1, 1]
    assert names["skip"].samples == (17,) and trainer.current_epoch == 1
    assert model.net.weight.isfinite().all() and not torch.equal(model.net.weight, before)
