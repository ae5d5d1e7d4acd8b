"""Naming, scanning and skipping under real libraries. The recipes of docs/bad-data.md run as they stand."""

import datasets
import lightning
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torch_geometric import loader as graph_loader
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCNConv, SAGEConv
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision.transforms import v2

import torchguard
from torchguard.messages.notes import refusal_behind

from ..project.test_docs import blocks
from ..support import ROOT, ended_by, refusal, said_in

pytestmark = pytest.mark.filterwarnings("ignore")

TRAINER_RECIPE, LIGHTNING_RECIPE = blocks(ROOT / "docs" / "bad-data.md", "py")[2:]
SIZES = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def classify(labels):
    return F.cross_entropy(torch.zeros(len(labels), 3), labels)


def test_a_shuffled_dataset_of_the_datasets_library_gives_the_rows_own_id():
    rows = datasets.Dataset.from_list([{"id": at, "label": 7 * (at == 17)} for at in range(64)]).shuffle(seed=0)
    error = refusal(lambda: [classify(batch["label"]) for batch in DataLoader(rows, 8)])
    assert rows[error.samples[0]]["id"] == 17 and "(id 17, row 17 of the original table)" in str(error)
    assert "Dataset of 64 samples" in str(error)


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
    assert ended_by(refusal(list, loader)).samples == torchguard.scan(loader, len).samples == (17,)


def test_roberta_past_its_positions():
    model = transformers.RobertaModel(transformers.RobertaConfig(max_position_embeddings=514, **SIZES))
    data = [torch.full((length,), 5) for length in (20, 514, 512, 513)]
    loader = DataLoader(data, 4, collate_fn=lambda ids: torch.nn.utils.rnn.pad_sequence(ids, True, 1))
    error = ended_by(refusal(lambda: [model(ids) for ids in loader]))
    assert error.samples == (1, 3) and "split or truncate" in str(error)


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


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("quick", [False, True])
def test_scan_finds_a_stray_edge_that_lands_in_the_next_graph(quick, workers):
    graphs = [Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 4 if at == 9 else 2]])) for at in range(32)]
    loader, layer = graph_loader.DataLoader(graphs, 8, num_workers=workers), GCNConv(2, 2)
    assert all(layer(batch.x, batch.edge_index).numel() for batch in loader)
    assert torchguard.scan(loader, lambda batch: layer(batch.x, batch.edge_index), quick=quick).samples == (9,)


def test_scan_finds_it_within_a_dict_and_leaves_a_lazy_layer_working():
    edges = [torch.tensor([[0, 1], [1, 4 if at == 9 else 2]]) for at in range(16)]
    samples, layer = [{"graph": Data(x=torch.ones(3, 2), edge_index=each)} for each in edges], SAGEConv(-1, 2)
    found = torchguard.scan(
        graph_loader.DataLoader(samples, 8), lambda batch: layer(batch["graph"].x, batch["graph"].edge_index)
    )
    assert found.samples == (9,) and layer(torch.ones(3, 2), edges[0]).shape == (3, 2)


def typed(labels):
    graph = HeteroData()
    graph["paper"].update({"num_nodes": len(labels), "y": labels})
    return graph


@pytest.mark.parametrize(
    "graph, labels_of",
    [
        (lambda labels: Data(num_nodes=len(labels), y=labels.max()), lambda batch: batch.y),
        (lambda labels: Data(num_nodes=len(labels), y=labels), lambda batch: batch.y),
        (typed, lambda batch: batch["paper"].y),
    ],
    ids=["of the graph", "of each node", "of a type of node"],
)
def test_a_graphs_label_is_named_with_no_loading(graph, labels_of):
    graphs = [graph(torch.tensor([1] * (at % 4) + [7 * (at == 10)])) for at in range(16)]
    loader = graph_loader.DataLoader(graphs, 8, shuffle=True)
    assert refusal(lambda: [classify(labels_of(batch)) for batch in loader]).samples == (10,)


def tokenizer_of(side):
    """Its padding and its mask are the tokens 8 and 9."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(10)}, "0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="8", mask_token="9", padding_side=side
    )


COLLATORS = {
    "padding": transformers.DataCollatorWithPadding,
    "seq2seq": transformers.DataCollatorForSeq2Seq,
    "causal": lambda tokenizer: transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    "masked": lambda tokenizer: transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3, seed=1),
}
TABLES = {"list": list, "table": datasets.Dataset.from_list, "subset": lambda rows: Subset(rows, range(15, -1, -1))}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("collator", COLLATORS)
def test_transformers_collators_name_a_sample_with_no_loading_and_never_for_padding(collator, table, side):
    def named(guilty):
        rows = [{"input_ids": [9 if at == guilty else 1] * (2 + at % 5)} for at in range(16)]
        loader = DataLoader(TABLES[table](rows), 16, collate_fn=COLLATORS[collator](tokenizer_of(side)))
        return refusal(lambda: [F.embedding(batch["input_ids"], torch.ones(8, 1)) for batch in loader]).samples

    assert (named(None), named(13)) == ((), (13,))


def test_a_text_that_is_too_long_is_named_by_its_mask():
    rows = datasets.Dataset.from_list([{"input_ids": [1] * length} for length in (3, 12, 10)])
    loader = DataLoader(rows, 3, collate_fn=transformers.DataCollatorWithPadding(tokenizer_of("right")))
    model = transformers.GPT2Model(
        transformers.GPT2Config(vocab_size=10, n_positions=10, n_embd=4, n_layer=1, n_head=1)
    )
    assert refusal(lambda: [model(**batch) for batch in loader]).samples == (1,)


def test_torchdatas_loader_is_scanned_and_a_whole_pass_over_it_is_not_skipped():
    labels = [at % 3 for at in range(32)]
    loader, skip = StatefulDataLoader(labels, 8, shuffle=True), torchguard.skipping()
    with skip:
        list(map(classify, loader))
    labels[21] = 7
    assert torchguard.scan(loader, classify).samples == (21,)
    with pytest.raises(torchguard.InvalidInputError) as caught, skip:
        list(map(classify, loader))
    assert "holds a whole loop" in said_in(caught.value)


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
