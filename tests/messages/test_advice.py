"""Each hint is followed to the letter in a scene that gets it, and withheld from a look-alike.

A hint with several readings has a scene for each. A scene is a generator: it yields the call that fails, is sent the
advice, and then mends the program and shows that it is right, and not only quiet.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchguard
from torchguard.messages import hints

from ..support import refusal, since

NAN = float("nan")
TRUTH = torch.arange(60) % 3
SCENES = []
NEED_A_LIBRARY = {  # see tests/libraries/test_advice.py
    "_dataset_has_more_classes",
    "_token_is_past_the_vocabulary",
    "_detector_counts_the_background",
    "_layer_kept_another_graph",
    "_model_has_no_such_segment",
}


def scene(hint, words, look_alike, needs=(1, 5), scenes=SCENES):
    def register(program):
        scenes.append(pytest.param(hint, words, program, look_alike, marks=since(*needs), id=program.__name__))

    return register


def follow(words, program, look_alike):
    steps = program()
    advice = str(refusal(next(steps))).splitlines()[-1]
    found = re.search(words, advice)
    assert found, advice
    with torchguard.guard(), pytest.raises(StopIteration):
        steps.send(found)
    assert not re.search(words, str(refusal(look_alike)))


def classify(labels, classes, **options):
    labels = torch.as_tensor(labels)
    return lambda: F.cross_entropy(torch.zeros(len(labels), classes, *labels.shape[1:]), labels, **options)


def look_up(ids, rows):
    return lambda: F.embedding(torch.as_tensor(ids), torch.zeros(rows, 1))


def learns(labels, classes, truth=TRUTH, **options):
    """Whether a model that is trained on these labels tells all the true classes apart."""
    inputs, model = F.one_hot(truth).float(), nn.Linear(int(truth.max()) + 1, classes)
    optimizer = torch.optim.SGD(model.parameters(), 2.0)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels, **options).backward()
        optimizer.step()
    is_sure, predicted = model(inputs).softmax(1).max(1)
    return len(predicted.unique()) == len(truth.unique()) and bool((is_sure > 0.8).all())


def renumbered(labels):
    values, numbers = labels.unique(return_inverse=True)
    return numbers, len(values)


def with_every_fifth(value):
    return TRUTH.masked_fill(torch.arange(60) % 5 == 0, value)


def test_ignoring_a_class_is_quiet_and_not_right():
    assert learns(TRUTH, 3) and not learns(TRUTH - 1, 3, ignore_index=-1)


@scene("_was_nan", "missing value", classify([0, -5], 3))
def an_empty_cell():
    column = TRUTH.double().masked_fill(torch.arange(60) == 7, NAN)
    yield classify(column.long().masked_fill(column != column, -(2**63)), 3)
    assert learns(column.masked_fill(column != column, TRUTH[7]).long(), 3)


def drawn(value=11):
    mask = torch.zeros(1, 1, 64, 64)
    mask[..., 9:40, 11:31], mask[..., 45:60, 5:50] = value, 6
    return mask


def with_a_lane():
    mask = drawn()[:, 0].long()
    mask[:, :, 20] = 12
    return mask


@scene("_mask_was_resized", 'mode="(nearest)"', classify(with_a_lane(), 12))
def an_interpolated_mask():
    smooth = F.interpolate(drawn(), size=(45, 45), mode="bicubic", align_corners=False)
    found = yield classify(smooth[:, 0].round().clamp(min=0).long(), 12)
    assert F.interpolate(drawn(), size=(45, 45), mode=found[1]).unique().tolist() == [0, 6, 11]


@scene("_has_one_output", r"always 0.* (\d) outputs", classify([0, 1, 2], 2))
def one_logit():
    found = yield classify(TRUTH % 2, 1)
    assert "ignore" not in found.string and learns(TRUTH % 2, int(found[1]), TRUTH % 2)


@scene("_binary_mask_was_smoothed", r"mask > (127)", classify([[0, 1, 255]], 2))
def a_smoothed_binary_mask():
    mask = (drawn() > 0).float()
    smooth, exact = (
        F.interpolate(each, size=(128, 128), mode=mode)[0]
        for each, mode in ((mask * 255, "bilinear"), (mask, "nearest"))
    )
    found = yield classify(smooth.long(), 2)
    assert ((smooth > int(found[1])).float() == exact).all()


@scene("_label_is_minus_1", "compute no loss where that leaves no label", classify([0, -1], 3))
def a_split_without_labels():
    batches = [torch.tensor([-1] * 8), with_every_fifth(-1)]
    yield classify(batches[0], 3)
    assert all(torch.isfinite(classify(labels, 3, ignore_index=-1)()) for labels in batches if (labels != -1).any())


@scene("_label_is_rare", "no label 0, subtract (1)", classify([*range(31), 102], 102))
def many_classes_from_one():
    found = yield classify([*range(1, 32), 102], 102)
    assert torch.isfinite(classify(torch.arange(1, 103) - int(found[1]), 102)())


@scene("_label_is_255", r"unlabelled, pass ignore_index=(255)", classify([0, 255], 3, ignore_index=2))
def unlabelled_pixels():
    found = yield classify(with_every_fifth(255), 3)
    assert learns(with_every_fifth(255), 3, ignore_index=int(found[1]))


@scene("_label_is_255", "divide it by (255)", classify([0, 1, 255], 2))
def a_binary_mask():
    found = yield classify(TRUTH % 2 * 255, 2)
    assert learns((((TRUTH % 2).float() * 255) / int(found[1])).long(), 2, TRUTH % 2)


@scene("_label_is_minus_100", r"-100 marks .* replace it with (\d+) in", classify([0, -7], 4, ignore_index=3))
def padding_of_another_value():
    found = yield classify(with_every_fifth(-100), 4, ignore_index=3)
    assert learns(with_every_fifth(int(found[1])), 4, ignore_index=3)


@scene("_label_is_minus_1", "If -1 is a class.*, renumber", classify([0, -100], 2, ignore_index=1))
def minus_one_is_a_class():
    yield classify(TRUTH - 1, 3)
    assert learns(*renumbered(TRUTH - 1))


@scene("_label_is_minus_1", r"unlabelled sample, pass ignore_index=(-1)", classify([0, -100, -1], 3))
def minus_one_is_unlabelled():
    found = yield classify(with_every_fifth(-1), 3)
    assert learns(with_every_fifth(-1), 3, ignore_index=int(found[1]))


@scene("_labels_start_at_one", "they start at 1, so subtract (1)", classify([0, 1, 2, 3] * 5, 3))
def labels_from_one():
    found = yield classify(TRUTH + 1, 3)
    assert learns(TRUTH + 1 - int(found[1]), 3)


@scene(
    "_labels_start_at_one",
    r"Otherwise, if 3 is a class, give .* (\d) outputs",
    classify([*range(1, 30), 5000] * 2, 5000),
)
def a_batch_without_the_first_class():
    labels = torch.arange(60) % 4
    found = yield classify(labels[labels > 0], 3)
    assert learns(labels, int(found[1]), labels)


@scene("_label_is_rare", "If 7 is a mistake, correct it", classify(with_every_fifth(7), 3))
def a_typo():
    labels = TRUTH.masked_fill(torch.arange(60) == 9, 7)
    yield classify(labels, 3)
    assert learns(labels.masked_fill(labels == 7, TRUTH[9]), 3)


@scene("_label_is_rare", r"rare class, give .* (\d) outputs", classify([0, 1, 2] * 9 + [999], 3))
def a_rare_class():
    labels = torch.tensor([0, 1, 2] * 3 + [3])
    found = yield classify(labels, 3)
    assert learns(labels, int(found[1]), labels)


@scene("_labels_go_beyond_the_classes", r"is a class, give .* (\d) outputs", classify([10, 20, 30] * 4, 3))
def a_narrow_head():
    labels = torch.arange(60) % 5
    found = yield classify(labels, 3)
    assert learns(labels, int(found[1]), labels)


@scene("_labels_go_beyond_the_classes", "ids of classes, renumber", classify(torch.arange(60) % 5, 3))
def ids_with_gaps():
    yield classify(10 * TRUTH + 10, 3)
    assert learns(*renumbered(10 * TRUTH + 10))


@scene(
    "_labels_go_beyond_the_classes", r"unlabelled sample, pass ignore_index=(\d+)", classify(torch.arange(60) % 5, 3)
)
def a_marker_just_past_the_classes():
    found = yield classify(with_every_fifth(3), 3)
    assert learns(with_every_fifth(3), 3, ignore_index=int(found[1]))


def ctc(label, classes):
    return lambda: F.ctc_loss(torch.zeros(4, 1, classes).log_softmax(2), torch.tensor([[1, label]]), [4], [2])


@scene("_no_room_for_the_blank", r"blank .* (\d) outputs", ctc(9, 3), needs=(2, 4))
def letters_from_one():
    found = yield ctc(3, 3)
    assert 0 < ctc(3, int(found[1]))() < float("inf")


@scene("_id_is_padding", "put the pad id in its place", look_up([5, -7], 10))
def labels_as_inputs():
    labels = torch.tensor([5, 6, -100])
    yield look_up(labels, 10)
    rows = nn.Embedding(10, 2, padding_idx=0)(labels.masked_fill(labels == -100, 0))
    assert rows[:2].abs().min() > 0 == rows[2].abs().max()


@scene("_id_is_padding", "an id and a row of its own", look_up([5, -100], 10))
def an_unknown_category():
    codes = torch.tensor([0, 9, -1])
    yield look_up(codes, 10)
    assert len(nn.Embedding(11, 1)(codes.masked_fill(codes == -1, 10)).unique()) == 3


@scene("_sequence_is_too_long", r"is (\d+) too long .*: split", look_up([[3, 1, 4, 19]], 16))
def a_long_text():
    text = torch.arange(20)
    found = yield look_up(torch.arange(len(text))[None], 16)
    assert sum(len(look_up(torch.arange(len(part)), 16)()) for part in text.split(20 - int(found[1]))) == len(text)


@scene("_sequence_is_too_long", r"If they are ids, the table needs (\d+) rows", look_up([[3, 1, 4, 19]], 16))
def sorted_ids():
    found = yield look_up(torch.arange(20)[None], 16)
    assert len(nn.Embedding(int(found[1]), 1)(torch.arange(20)).unique()) == 20


@scene("_ids_go_beyond_the_table", r"embedding needs (\d+) rows", look_up([5, -7], 10))
def more_users_than_rows():
    users = torch.randperm(20)
    found = yield look_up(users, 16)
    assert "resize_token_embeddings" not in found.string
    assert len(nn.Embedding(int(found[1]), 1)(users).unique()) == 20


def pick_rows():
    return torch.zeros(3, 2)[torch.tensor([0, 4])]


@scene("_edge_past_the_last_node", "renumber the edges", pick_rows, needs=(2, 4))
def a_filtered_graph():
    features, kept, edges = torch.randn(5, 2), torch.tensor([0, 2, 4]), torch.tensor([0, 4])
    yield lambda: features[kept][edges]
    assert features[kept][torch.searchsorted(kept, edges)].equal(features[edges])


@scene(
    "_edge_past_the_last_node", "from 1, subtract (1)", lambda edges=(0, 7): torch.ones(3)[list(edges)], needs=(2, 4)
)
def nodes_from_one():
    features, edges = torch.randn(3, 2), torch.tensor([1, 2, 3])
    found = yield lambda: features[edges]
    assert features[edges - int(found[1])].equal(features)


def gather(index):
    return lambda: torch.arange(5).gather(0, torch.tensor([index]))


@scene("_negative_index", r"is meant to, add (\d) to it", gather(-100), needs=(2, 4))
def counting_from_the_end():
    found = yield gather(-1)
    assert gather(-1 + int(found[1]))() == torch.arange(5)[-1]


def bce(scores, targets):
    return lambda: F.binary_cross_entropy(torch.as_tensor(scores), torch.as_tensor(targets))


def on_a_loader(labels):
    return [bce(torch.full((4,), 0.5), batch)() for batch in DataLoader(torch.tensor(labels), 4)]


@scene("_not_finite", "already held it when it was loaded", bce([0.5], torch.zeros(1) / 0), needs=(2, 4))
def a_missing_label():
    found = yield lambda: on_a_loader([1.0, 0, 1, 0, 0, NAN, 1, 1])
    assert "overflow" not in found.string and "finite=" not in found.string
    assert all(loss.isfinite() for loss in on_a_loader([1.0, 0, 1, 0, 0, 1, 1, 1]))


@scene("_not_finite", 'rerun with finite="(op)"', lambda: on_a_loader([1.0, 0, NAN, 0]), needs=(2, 4))
def a_nan_from_an_op():
    def draw():
        return torch.multinomial(torch.tensor([1.0, -1.0]).sqrt(), 1)

    found = yield draw
    with pytest.raises(torchguard.InvalidInputError, match="sqrt made NaN"), torchguard.guard(finite=found[1]):
        draw()


@scene("_logits_given_to_bce", r"\((binary_cross_entropy_with_logits)\)", bce([1.000001], [1.0]), needs=(2, 4))
def logits_as_probabilities():
    logits, targets = torch.tensor([-2.0, 3]), torch.ones(2)
    found = yield bce(logits, targets)
    assert getattr(F, found[1])(logits, targets).allclose(bce(logits.sigmoid(), targets)())


@scene("_targets_are_on_another_scale", "map them to 0 and 1", bce([0.5], [2.0]), needs=(2, 4))
def targets_of_minus_and_plus_one():
    signs = torch.tensor([-1.0, 1])
    yield bce([0.5, 0.5], signs)
    assert bce([0.0, 1], (signs + 1) / 2)() == 0


@scene("_targets_are_on_another_scale", "divide it by (255)", bce([0.5, 0.5], [128.0, 255]), needs=(2, 4))
def targets_as_bytes():
    found = yield bce([0.5, 0.5], [0.0, 255])
    assert bce([0.0, 1], torch.tensor([0.0, 255]) / int(found[1]))() == 0


def with_a_rounding_error():
    return torch.tensor([-1e-8, 1]).multinomial(1)


@scene("_logits_given_to_multinomial", "apply softmax", with_a_rounding_error, needs=(2, 4))
def logits_as_weights():
    logits = torch.tensor([-20.0, 30])
    yield lambda: logits.multinomial(1)
    assert logits.softmax(0).multinomial(1) == 1


def solve(factors, pivots):
    return lambda: torch.linalg.lu_solve(factors, torch.as_tensor(pivots, dtype=torch.int32), torch.ones(2, 1))


@scene("_pivots_start_at_zero", "add (1)", solve(torch.eye(2), [1, 7]), needs=(2, 4))
def pivots_from_scipy():
    matrix = torch.tensor([[4.0, 1], [2, 3]])
    factors, pivots = torch.linalg.lu_factor(matrix)
    found = yield solve(factors, pivots - 1)
    assert (matrix @ solve(factors, pivots - 1 + int(found[1]))()).allclose(torch.ones(2, 1))


@pytest.mark.parametrize("hint, words, program, look_alike", SCENES)
def test_following_it(hint, words, program, look_alike):
    follow(words, program, look_alike)


def test_no_hint_lacks_a_scene():
    every = {hint.__name__ for some in hints.HINTS.values() for hint in some}
    assert every == {each.values[0] for each in SCENES} | NEED_A_LIBRARY


@pytest.mark.parametrize("labels", [TRUTH - 1, TRUTH + 1, with_every_fifth(255), torch.arange(60) % 5])
def test_scan_gives_the_same_hint_as_the_error(labels):
    loader = DataLoader(labels, 60)
    at_run_time = str(refusal(classify(labels, 3))).splitlines()[-1]
    assert str(torchguard.scan(loader, lambda batch: classify(batch, 3)())).splitlines()[-1] == at_run_time


@pytest.mark.parametrize("stray", [-1, 99])
def test_scan_tells_a_systematic_fault_from_a_stray(stray):
    labels = (TRUTH + 1).masked_fill(torch.arange(60) == 4, stray)
    _, systematic, other = str(torchguard.scan(DataLoader(labels, 20), lambda batch: classify(batch, 3)())).split(
        "\n\n"
    )
    assert (
        systematic.startswith("20 samples")
        and "subtract 1" in systematic
        and str(stray) not in systematic.split("called")[0]
    )
    assert other.startswith("1 sample") and "dataset[4]" in other and "subtract 1" not in other


def test_but_a_range_of_classes_stays_one_fault():
    labels = torch.cat([TRUTH, torch.tensor([3] * 9 + [4, 4, 6, 9])])
    _, fault = str(torchguard.scan(DataLoader(labels, 20), lambda batch: classify(batch, 3)())).split("\n\n")
    assert "10 outputs" in fault
