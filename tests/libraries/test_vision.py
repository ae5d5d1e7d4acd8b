import pytest
import timm.data
import torch
import torchvision
from torchvision.models import detection

import torchguard

from ..support import ended_by, output_of, python, refusal, script

pytestmark = pytest.mark.filterwarnings("ignore")


def detect(build, label):
    model = build(weights_backbone=None, num_classes=3, min_size=64, max_size=64).train()
    boxes = torch.tensor([[4.0, 4, 40, 40], [20, 20, 60, 60], [2, 30, 30, 62]])
    data = [
        (torch.rand(3, 64, 64), {"boxes": boxes, "labels": torch.tensor([1, label if at == 2 else 2, 1])})
        for at in range(4)
    ]
    for images, targets in torch.utils.data.DataLoader(data, 2, collate_fn=lambda batch: tuple(zip(*batch))):
        model(list(images), list(targets))


@pytest.mark.parametrize(
    "build, layer",
    [(detection.fasterrcnn_resnet50_fpn, "box_predictor.cls_score"), (detection.retinanet_resnet50_fpn, "cls_logits")],
)
def test_a_label_past_a_detectors_classes(build, layer):
    error = refusal(detect, build, 3)
    assert "includes the background" in str(error) and "num_classes=4" in str(error) and layer in str(error)
    assert ended_by(error).samples == (2,)
    with torchguard.guard() as report:
        detect(build, 2)
    assert not report.unchecked


def test_timms_mixup():
    model, mixup = torchvision.models.resnet18(num_classes=3), timm.data.Mixup(num_classes=3)
    message = str(refusal(lambda: model(mixup(torch.rand(4, 3, 32, 32), torch.tensor([0, 3, 4, 5]))[0])))
    assert "give ResNet.fc 6 outputs, and raise num_classes" in message


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_the_batch_index_of_a_box(name):
    def pool(image):
        boxes = torch.tensor([[0.0, 0, 0, 3, 3], [image, 0, 0, 3, 3]])
        return getattr(torchvision.ops, name)(torch.ones(2, 4, 5, 5, requires_grad=True), boxes, 2)

    error = refusal(pool, 2)
    assert (error.op, error.position, error.value) == (name, (1, 0), 2) and "the batch has 2 images" in str(error)
    with pytest.raises(torchguard.InvalidInputError):
        exec("import torchvision\n" + error.reproducer(), {})
    expected = pool(1.5)
    with torchguard.guard() as report:
        assert torch.equal(pool(1.5), expected)
    assert report.checks == {"roi": 1}


def test_torchvision_may_be_imported_later():
    code = """
        import torch, torchguard
        report = torchguard.enable()
        import torchvision
        torchvision.ops.roi_align(torch.ones(1, 1, 5, 5), torch.zeros(1, 5), 2)
        print(report.checks["roi"])
    """
    assert output_of(code) == "1"


def test_torchvision_may_be_what_first_imports_torch(tmp_path):
    program = "import torchvision, torch; torchvision.ops.roi_align(torch.ones(1, 1, 5, 5), torch.ones(1, 5), 2)"
    assert "the batch has 1 image" in python("-m", "torchguard", "run", script(tmp_path, program)).stderr
