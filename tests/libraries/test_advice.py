"""The hints and the names of samples that need a library. See `tests/messages/test_advice.py`."""

import shutil
import tempfile
from pathlib import Path

import datasets
import pandas
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from torch_geometric.nn import GCNConv
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

import torchguard

from ..messages import test_advice
from ..messages.test_advice import follow
from ..support import ended_by, refusal, said_in

pytestmark = pytest.mark.filterwarnings("ignore")

SCENES = []


def scene(*args):
    return test_advice.scene(*args, scenes=SCENES)


def image_folder(root, *names, **options):
    for name in names:
        Path(root, name).mkdir(exist_ok=True)
        for number in range(2):
            Image.new("RGB", (64, 64)).save(Path(root, name, f"{number}.jpg"))
    return torchvision.datasets.ImageFolder(root, torchvision.transforms.ToTensor(), **options)


def train_on(folder):
    return [F.cross_entropy(torch.zeros(len(labels), 2), labels) for _, labels in DataLoader(folder, 3)]


def with_shifted_labels():
    with tempfile.TemporaryDirectory() as root:
        train_on(image_folder(root, "cats", "dogs", "rats", target_transform=lambda label: label + 1))


@scene("_dataset_has_more_classes", r'3 classes, one for each folder: "(.*?)", "cats" and "dogs"', with_shifted_labels)
def a_hidden_folder():
    with tempfile.TemporaryDirectory() as root:
        found = yield lambda: train_on(image_folder(root, ".ipynb_checkpoints", "cats", "dogs"))
        shutil.rmtree(Path(root, found[1]))
        assert train_on(image_folder(root)) and image_folder(root).class_to_idx == {"cats": 0, "dogs": 1}


def bert(kind=transformers.BertModel, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return kind(transformers.BertConfig(vocab_size=50, **sizes, **options))


def a_third_segment():
    bert()(torch.tensor([[1, 2]]), token_type_ids=torch.tensor([[0, 2]]))


@scene("_token_is_past_the_vocabulary", r"model\.(resize_token_embeddings)\(", a_third_segment)
def an_added_token():
    model, ids = bert(), torch.tensor([[1, 50]])
    known = model.get_input_embeddings().weight.clone()
    found = yield lambda: model(ids)
    getattr(model, found[1])(51)
    assert model(ids).last_hidden_state.isfinite().all() and model.get_input_embeddings().weight[:50].equal(known)


@scene("_model_has_no_such_segment", "If it is, leave out token_type_ids", a_third_segment)
def segments_for_a_model_without_them():
    model, ids = bert(type_vocab_size=1), torch.tensor([[1, 2]])
    yield lambda: model(ids, token_type_ids=torch.tensor([[0, 1]]))
    assert model(ids).last_hidden_state.isfinite().all()


def detect(classes, labels, box=(2.0, 2, 20, 22)):
    trunk = torch.nn.Conv2d(3, 4, 4, stride=4)
    trunk.out_channels = 4
    options = {"rpn_anchor_generator": AnchorGenerator(((16,),), ((1.0,),)), "min_size": 32, "max_size": 32}
    model = FasterRCNN(trunk, classes, box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 1), **options)
    target = {"boxes": torch.tensor([box] * len(labels)), "labels": torch.tensor(labels)}
    return sum(model([torch.rand(3, 32, 32)], [target]).values())


@scene("_detector_counts_the_background", r"pass num_classes=(\d)", test_advice.classify([1, 2], 2))
def no_class_for_the_background():
    found = yield lambda: detect(2, [2])
    assert detect(int(found[1]), [2]).isfinite() and detect(int(found[1]), [1]).isfinite()


LARGE, SMALL = (torch.ones(5, 2), torch.tensor([[0, 4], [4, 0]])), (torch.randn(3, 2), torch.tensor([[0, 1], [1, 0]]))


def convolve(layer, nodes, edges):
    """PyG raises an error of its own, and the traceback shows ours above it."""
    try:
        layer(nodes, edges)
    except IndexError as error:
        raise error.__context__ from None


@scene(
    "_layer_kept_another_graph",
    "Set cached=False",
    lambda: convolve(GCNConv(2, 2, normalize=False), SMALL[0], LARGE[1]),
)
def a_cached_layer():
    layer, fresh = GCNConv(2, 2, cached=True), GCNConv(2, 2, cached=False)
    layer(*LARGE)
    yield lambda: convolve(layer, *SMALL)
    first = fresh(*SMALL)
    fresh(*LARGE)
    assert fresh(*SMALL).equal(first)


@pytest.mark.parametrize("hint, words, program, look_alike", SCENES)
def test_following_it(hint, words, program, look_alike):
    follow(words, program, look_alike)


def test_no_hint_lacks_a_scene():
    assert {each.values[0] for each in SCENES} == test_advice.NEED_A_LIBRARY


def failure_of(run):
    with pytest.raises(Exception) as caught, torchguard.guard():
        run()
    return caught.value


def test_the_file_of_an_image_that_cannot_be_loaded(tmp_path):
    folder = image_folder(tmp_path, "cats")
    (tmp_path / "cats" / "1.jpg").write_bytes((tmp_path / "cats" / "1.jpg").read_bytes()[:640])
    assert f'dataset[1] (path "{tmp_path}/cats/1.jpg")' in said_in(failure_of(lambda: list(DataLoader(folder))))


def test_and_where_no_variable_has_the_path(tmp_path):
    class Permuted(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return Image.open(tmp_path / "cats" / f"{1 - index}.jpg").convert("L").size

    image_folder(tmp_path, "cats")
    (tmp_path / "cats" / "1.jpg").write_bytes((tmp_path / "cats" / "1.jpg").read_bytes()[:640])
    said = said_in(failure_of(lambda: list(DataLoader(Permuted(), sampler=[1, 0]))))
    assert f'dataset[0] (path "{tmp_path}/cats/1.jpg")' in said


@pytest.mark.parametrize(
    "mix", [lambda table: table.shuffle(1), lambda table: table.train_test_split(2, seed=1)["train"]]
)
def test_the_row_behind_a_shuffled_table(mix):
    table = mix(datasets.Dataset.from_dict({"label": [7 if row == 21 else row % 3 for row in range(40)]}))
    error = refusal(lambda: [test_advice.classify(batch["label"], 3)() for batch in DataLoader(table, 8)])
    assert "(row 21 of the original table)" in str(error) and table[error.samples[0]]["label"] == 7


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize(
    "renumber", [lambda table: table.select(range(8, 40)), lambda table: table.shuffle(2).map(lambda row: {"id2": 0})]
)
def test_a_row_that_was_renumbered_is_not_called_the_original(renumber, is_on_disk, tmp_path):
    table = datasets.Dataset.from_dict({"label": [7 if row == 21 else row % 3 for row in range(40)]})
    if is_on_disk:
        table.save_to_disk(tmp_path)
        table = datasets.load_from_disk(tmp_path)

    def said_of(table):
        return str(refusal(lambda: [test_advice.classify(batch["label"], 3)() for batch in DataLoader(table, 8)]))

    assert "(row 21 of the original table)" in said_of(table.shuffle(1))
    row = list(renumber(table)["label"]).index(7)
    assert f"(row {row} of the table underneath, which" in said_of(renumber(table).shuffle(1))


class FromAFrame(torch.utils.data.Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return {"label": self.frame["label"].iloc[index]}


@pytest.mark.parametrize(
    "make, holder", [(datasets.Dataset.from_pandas, "dataset"), (FromAFrame, "dataset.frame.iloc")]
)
def test_an_empty_label_cell(make, holder):
    frame, model = (
        pandas.DataFrame({"label": [0, 1, 2] * 9 + [None]}),
        bert(transformers.BertForSequenceClassification, num_labels=3),
    )

    def step(batch):
        return model(torch.ones(len(batch["label"]), 3, dtype=torch.long), labels=batch["label"]).loss

    def train(frame):
        model.config.problem_type = None
        loader = DataLoader(make(frame), 4)
        return [step(batch) for batch in loader]

    assert f'"label" is missing in {holder}[27]' in said_in(failure_of(lambda: train(frame)))
    assert "is missing" not in said_in(failure_of(lambda: train(frame.dropna())))
    assert "is missing" not in said_in(failure_of(lambda: train(frame.assign(other_label=frame["label"], label=1.0))))
    assert train(frame.dropna().astype(int)) and model.config.problem_type == "single_label_classification"


def test_a_text_that_is_too_long_for_bert():
    model, data = (
        bert(max_position_embeddings=16),
        [torch.ones(30 if row == 5 else 4 + row % 3).long() for row in range(8)],
    )
    loader = DataLoader(data, 8, collate_fn=lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
    assert "dataset[5] (length 30)" in said_in(ended_by(failure_of(lambda: [model(ids) for ids in loader])))


def test_torchvisions_assertion_about_a_box():
    def train():
        for boxes in DataLoader(torch.tensor([[2.0, 2, 2 if row == 2 else 9, 9] for row in range(4)])):
            detect(2, [1], boxes[0].tolist())

    assert "batch 3 of this pass, with the sample 2." in said_in(failure_of(train))
