"""Correct programs on real libraries, each run plain and in every mode. `tests/programs` says how."""

import tempfile

import accelerate
import lightning
import timm.data
import timm.optim
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric import data as graph_data
from torch_geometric import loader as graph_loader
from torch_geometric import nn as graph_nn

from ..programs.rows import CPU, correct_program
from ..programs.training import CLASSES, TOKENS, Classifier, descend, train

SIZES = {"vocab_size": TOKENS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
DECODER = {**SIZES, **SPECIAL_TOKENS, "intermediate_size": 16, "num_key_value_heads": 1}
LANGUAGE_MODELS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES, **SPECIAL_TOKENS),
    "llama": lambda: transformers.LlamaConfig(**DECODER),
    "mixtral": lambda: transformers.MixtralConfig(**DECODER, num_local_experts=4),
}


def language_model(run, name):
    return run.place(transformers.AutoModelForCausalLM.from_config(LANGUAGE_MODELS[name]()))


def padded_tokens(run):
    mask = run.place((torch.arange(6) >= torch.tensor([[0], [2]])).long())
    return {"input_ids": run.ids(TOKENS, 2, 6), "attention_mask": mask}


def language_model_step(run, model):
    tokens, optimizer = padded_tokens(run), torch.optim.AdamW(model.parameters())
    output = model(**tokens, labels=tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100))
    output.loss.backward()
    optimizer.step()
    return output.loss, output.logits, model


@correct_program(cases={"gpt2": "gpt2", "llama": "llama"})
def test_training_a_language_model(run, name):
    return language_model_step(run, language_model(run, name))


@correct_program(devices=CPU)
def test_training_a_mixture_of_experts_with_checkpoints(run):
    model = language_model(run, "mixtral")
    model.gradient_checkpointing_enable()
    return language_model_step(run, model)


GENERATION = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2},
    "beams": {"num_beams": 3, "no_repeat_ngram_size": 2},
    "static_cache": {"cache_implementation": "static", "disable_compile": True},
}


@correct_program(cases=GENERATION)
def test_generate(run, options):
    return language_model(run, "llama").eval().generate(**padded_tokens(run), max_new_tokens=3, **options)


@correct_program(devices=CPU)
def test_a_model_that_is_saved_and_loaded(run):
    with tempfile.TemporaryDirectory() as folder:
        language_model(run, "llama").save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.resize_token_embeddings(TOKENS + 2, mean_resizing=False)
        return language_model_step(run, model)


def collate_as_a_tokenizer_does(samples):
    return transformers.BatchEncoding(transformers.default_data_collator(samples))


TRAINER = {
    "accumulating": {"gradient_accumulation_steps": 2},
    "bfloat16_and_smoothing": {"bf16": True, "label_smoothing_factor": 0.1},
}


@correct_program(devices=CPU, cases=TRAINER)
def test_trainer(run, options):
    config = transformers.BertConfig(**SIZES, intermediate_size=16, num_labels=CLASSES)
    model = transformers.BertForSequenceClassification(config)
    samples = [{"input_ids": run.ids(TOKENS, 6), "labels": row % CLASSES} for row in range(12)]
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=2, per_device_train_batch_size=3, **quiet, **options
        )
        trainer = transformers.Trainer(model, arguments, collate_as_a_tokenizer_does, samples)
        return trainer.train().training_loss, trainer.predict(samples).predictions, model


def shuffled_batches(run):
    return DataLoader(TensorDataset(run.ids(TOKENS, 12, 5), run.ids(CLASSES, 12)), 4, shuffle=True)


@correct_program(devices=CPU)
def test_accelerate(run):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # a Trainer leaves its settings there
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Classifier()
    model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), shuffled_batches(run))
    for ids, labels in batches:
        with accelerator.accumulate(model):
            accelerator.backward(run.record(functional.cross_entropy(model(ids), labels)))
            optimizer.step()
            optimizer.zero_grad()
    return model


class LightningClassifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.classifier = Classifier()

    def training_step(self, batch):
        return functional.cross_entropy(self.classifier(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


LIGHTNING = {
    "accumulating": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
    "bfloat16": {"precision": "bf16-mixed"},
}


@correct_program(devices=CPU, cases=LIGHTNING)
def test_lightning(run, options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    model, trainer = LightningClassifier(), lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options)
    trainer.fit(model, shuffled_batches(run), shuffled_batches(run))
    return model, trainer.callback_metrics["loss"]


def small_detector():
    detection = torchvision.models.detection
    backbone = nn.Conv2d(3, 4, 8, stride=8)
    backbone.out_channels = 4
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((8, 16),), ((1.0,),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, CLASSES),
    )


@correct_program(devices=CPU)
def test_a_torchvision_detector(run):
    model, boxes = small_detector(), torchvision.tv_tensors.BoundingBoxes
    corners = [[2.0, 2, 20, 20], [10, 12, 30, 28]]
    target = {"boxes": boxes(corners, format="XYXY", canvas_size=(32, 32)), "labels": torch.tensor([1, 2])}
    samples = [(run.randn(3, 32, 32), target) for _ in range(4)]
    for images, targets in DataLoader(samples, 2, collate_fn=lambda batch: tuple(zip(*batch))):
        descend(run, sum(model(images, targets).values()), *model.parameters())
    return model.eval()(images)


@correct_program(devices=CPU)
def test_torchvisions_random_transforms(run):
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(8), v2.RandomRotation(20), v2.RandAugment(), v2.ToDtype(torch.float32)])
    mix = v2.CutMix(num_classes=CLASSES)

    def collate(labels):
        images = [augment(torch.randint(256, (3, 12, 12), dtype=torch.uint8)) for _ in labels]
        return mix(torch.stack(images), torch.tensor(labels))

    return list(DataLoader([0, 1, 2, 1], 2, collate_fn=collate))


IMAGE_MODELS = {
    "swin": lambda: timm.models.SwinTransformer(
        32, 4, 3, CLASSES, embed_dim=8, depths=[2], num_heads=[2], window_size=4
    ),
    "convnext": lambda: timm.models.ConvNeXt(
        3, CLASSES, depths=[1] * 4, dims=[4] * 4, patch_size=2, drop_path_rate=0.2
    ),
}


@correct_program(devices=CPU, cases=IMAGE_MODELS)
def test_timm_with_mixup(run, build):
    model, mixup = build(), timm.data.Mixup(num_classes=CLASSES)
    batches = (mixup(run.randn(2, 3, 32, 32), run.ids(CLASSES, 2)) for _ in range(2))
    return train(run, model, optimizer=timm.optim.create_optimizer_v2(model, "lamb", lr=0.01), batches=batches)


GRAPH_LAYERS = {"gcn": graph_nn.GCNConv, "gat": graph_nn.GATConv, "sage": graph_nn.SAGEConv}


@correct_program(cases=GRAPH_LAYERS)
def test_graph_classification(run, kind):
    graphs = [
        graph_data.Data(torch.randn(5, 4), torch.randint(5, (2, 8)), y=torch.randint(CLASSES, (1,))) for _ in range(4)
    ]
    layer = run.place(kind(4, CLASSES))
    for batch in graph_loader.DataLoader(graphs, 2, shuffle=True):
        batch = batch.to(run.device)
        logits = graph_nn.global_mean_pool(layer(batch.x, batch.edge_index), batch.batch)
        descend(run, functional.cross_entropy(logits, batch.y), *layer.parameters())
        run.record(batch.to_dict())
