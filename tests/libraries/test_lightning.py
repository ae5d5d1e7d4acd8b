import json

import lightning
import pytest
import torch
from torch import nn

import torchguard

from ..support import python, raises_plainly, refusal, script

pytestmark = pytest.mark.filterwarnings("ignore")


class Segmenter(lightning.LightningModule):
    def __init__(self, **loss_options):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 21, 1))
        self.criterion = nn.CrossEntropyLoss(**loss_options)

    def training_step(self, batch):
        self.loss = self.criterion(self.net(batch[0]), batch[1])
        return self.loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(rows=slice(None), **loss_options):
    torch.manual_seed(0)
    masks = torch.randint(21, (4, 6, 6))
    masks[rows, 2, 3:] = 255
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.rand(4, 3, 6, 6), masks), batch_size=2)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    model = Segmenter(**loss_options)
    lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet).fit(model, data)
    return model.loss.item()


def test_a_mask_that_holds_255():
    with raises_plainly():
        fit()
    error = refusal(fit)
    assert (error.module, error.value, error.position) == ("criterion", 255, (0, 2, 3))
    assert "from Segmenter.net.1 (Conv2d, 8 -> 21)" in str(error) and "ignore_index=255" in str(error)


def test_following_the_hint_gives_the_same_loss_as_without_the_guard():
    expected = fit(ignore_index=255)
    with torchguard.guard() as report:
        assert fit(ignore_index=255) == expected
    assert report.checks["cross_entropy"] == 4


def test_the_sample_is_named():
    assert refusal(fit, rows=2).samples == (2,)


@pytest.mark.parametrize("level", ["step", "op"])
def test_finite_stays_quiet_and_sees_the_gradients_of_a_closure(level):
    expected = fit(ignore_index=255)
    with torchguard.guard(finite=level) as report:
        assert fit(ignore_index=255) == expected
    assert report.checks["finite"] == 8


def test_the_record_of_a_run_that_stops_for_sigterm(tmp_path):
    code = f"""
        import os, signal
        from {__name__} import Segmenter, fit
        Segmenter.on_train_batch_start = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        fit(ignore_index=255)
    """
    python("-m", "torchguard", "run", "--report-file", tmp_path / "r.json", script(tmp_path, code))
    assert json.loads((tmp_path / "r.json").read_text())["outcome"] == "terminated"
