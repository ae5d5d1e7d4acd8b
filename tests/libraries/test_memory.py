"""The scenes of `tests/memory` on real models, and the libraries that retry or clear up after such an error."""

import accelerate
import lightning
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.data import DataLoader

from torchguard.messages import notes

from ..memory import scenes
from ..memory.scenes import GIB, Workload, causes_in, guarded, note_of, room_for, rows_of
from ..memory.workloads import WORKLOADS, call, padded, padded_images

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("empty_card"), pytest.mark.filterwarnings("ignore")]

ENCODER = WORKLOADS["encoder"]


def tokens(length):
    return torch.zeros(128 * length, dtype=torch.long)


def image(length):
    return torch.zeros(3, 224 * length, 224)


def logits(model, batch):
    return model(batch).logits


def llama():
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=8000))


MODELS = {
    "gpt2": Workload(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()), tokens, logits, 32, padded),
    "llama": Workload(llama, tokens, logits, 64, padded),
    "resnet50": Workload(torchvision.models.resnet50, image, call, 32, padded_images),
    "convnext": Workload(lambda: timm.create_model("convnext_base"), image, call, 16, padded_images),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", scenes.SCENES)
def test_scene(name, model, tmp_path):
    scenes.check(name, MODELS[model], tmp_path)


def test_checkpointing_that_is_idle_in_eval_mode():
    work = MODELS["llama"]
    model = work.model()
    model.gradient_checkpointing_enable()
    with room_for(4 * GIB):
        note = note_of(work.loss, model.eval(), work.batch(128))
        assert "acts only in train mode" in note and "utils.checkpoint" not in note
        with guarded():
            work.loss(model.train(), work.batch(128)).backward()
        model.zero_grad()
        assert "train mode" not in note_of(work.loss, model, work.batch(4096))


@pytest.mark.parametrize("block_is", ["around the loop", "around each try"])
def test_accelerate_finds_the_same_batch_size(block_is):
    model = ENCODER.model()

    def search(block):
        @accelerate.utils.find_executable_batch_size(starting_batch_size=256)
        def train(size):
            model.zero_grad()
            with block():
                ENCODER.loss(model, ENCODER.batch(size)).backward()
            return size

        model.zero_grad()
        with room_for(8 * GIB):
            return train()

    expected = search(torch.enable_grad)
    with guarded() if block_is == "around the loop" else torch.enable_grad():
        assert search(guarded if block_is == "around each try" else torch.enable_grad) == expected < 256


class Trained(lightning.LightningModule):
    def __init__(self, batch_size):
        super().__init__()
        self.encoder, self.batch_size = ENCODER.make_model(), batch_size

    def training_step(self, batch):
        return ENCODER.loss(self.encoder, batch)

    def train_dataloader(self):
        return DataLoader([tokens(1)] * 4096, self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(folder):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(accelerator="cuda", devices=1, max_steps=2, default_root_dir=folder, **quiet)


def test_lightning_finds_the_same_batch_size(tmp_path):
    def search():
        with room_for(4 * GIB):
            return lightning.pytorch.tuner.Tuner(trainer(tmp_path)).scale_batch_size(Trained(8), init_val=8)

    expected = search()
    with guarded():
        assert search() == expected < 4096


def test_the_note_is_written_before_lightning_moves_the_model_away(tmp_path):
    with room_for(4 * GIB):
        note = note_of(trainer(tmp_path).fit, Trained(256))
    assert causes_in(note) == {"batch"} and "parameters" in rows_of(note) and "encoder.blocks.*" in note


def test_so_is_that_on_a_mismatch(tmp_path):
    model = Trained(2)
    model.extras = [nn.Linear(1000, 2)]
    model.training_step = lambda batch: model.extras[0](model.encoder(batch)).sum()
    with pytest.raises(RuntimeError) as caught, guarded():
        trainer(tmp_path).fit(model)
    note, _of_the_batch = notes.own_notes(caught.value)
    assert "Trained.extras[0] is in a plain list, so it stayed on cpu" in note
