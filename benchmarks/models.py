"""Real models at real sizes. Each builder takes a `Scale`, and returns one step, written as a tuned loop would be.

The batch comes from pinned memory without blocking and nothing reads the loss, which is the worst case for a sync.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

MODELS = {}  # name: (builder, the library that it needs)


class Scale(NamedTuple):
    device: str
    is_toy: bool = False

    def __call__(self, real, toy):
        return toy if self.is_toy else real

    def build(self, make):
        with torch.device(self.device):
            return make()

    def feed(self, *tensors):
        held = [tensor.pin_memory() if self.device == "cuda" else tensor for tensor in tensors]
        return lambda: [tensor.to(self.device, non_blocking=True) for tensor in held]

    def training(self, model, loss, batch=tuple, autocast=True):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

        def step():
            with torch.autocast(self.device, torch.bfloat16, enabled=autocast and not self.is_toy):
                value = loss(*batch())
            value.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step


def model(name, needs="torch"):
    return lambda build: MODELS.setdefault(name, (build, needs))


def _classifier(scale, net, images):
    images = images.to(scale.device)
    return scale.training(
        net, lambda y: F.cross_entropy(net(images), y), scale.feed(torch.randint(10, images.shape[:1]))
    )


@model("MLP, batch 64")
def mlp(scale):
    net = scale.build(lambda: nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)))
    return _classifier(scale, net, torch.randn(64, 784))


@model("ResNet-50, batch 128", "torchvision")
def resnet50(scale):
    import torchvision

    net, side = scale.build(torchvision.models.resnet50).to(memory_format=torch.channels_last), scale(224, 32)
    return _classifier(scale, net, torch.randn(scale(128, 2), 3, side, side).to(memory_format=torch.channels_last))


def _language_model(scale, net, batch, length):
    ids = torch.randint(net.config.vocab_size, (scale(batch, 2), scale(length, 8)))
    return scale.training(net.train(), lambda ids: net(input_ids=ids, labels=ids).loss, scale.feed(ids))


def _gpt2(scale):
    import transformers

    config = transformers.GPT2Config(n_layer=scale(12, 1), n_embd=scale(768, 24))
    return scale.build(lambda: transformers.GPT2LMHeadModel(config))


@model("GPT-2 training, 8 x 1024", "transformers")
def gpt2_training(scale):
    return _language_model(scale, _gpt2(scale), 8, 1024)


@model("Llama 1B training", "transformers")
def llama_training(scale):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=scale(2048, 32),
        intermediate_size=scale(5632, 32),
        num_hidden_layers=scale(22, 1),
        num_attention_heads=scale(32, 4),
        num_key_value_heads=4,
    )
    return _language_model(scale, scale.build(lambda: transformers.LlamaForCausalLM(config)), 2, 1024)


@model("Mixtral-style training", "transformers")
def mixture_of_experts(scale):
    import transformers

    sizes = {"hidden_size": scale(1024, 32), "intermediate_size": scale(2048, 32)}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=scale(8, 1), num_attention_heads=scale(16, 8))
    net = scale.build(lambda: transformers.MixtralForCausalLM(config)).to(scale(torch.bfloat16, torch.float32))
    return _language_model(scale, net, 4, 1024)


@model("GPT-2, four beams, 8 tokens", "transformers")
def gpt2_beams(scale):
    net, ids = (
        _gpt2(scale).eval().to(scale(torch.bfloat16, torch.float32)),
        torch.randint(30000, (4, 32)).to(scale.device),
    )
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0, "num_beams": 4}
    return lambda: net.generate(ids, attention_mask=torch.ones_like(ids), **options)


@model("GAT, 1.2 million edges", "torch_geometric")
def graph_attention(scale):
    from torch_geometric.nn import GAT

    nodes, net = scale(170_000, 100), GAT(128, 128, 3, 40, heads=4).to(scale.device)
    x, edges, y = scale.build(
        lambda: (torch.randn(nodes, 128), torch.randint(nodes, (2, nodes * 7)), torch.randint(40, (nodes,)))
    )
    return scale.training(net, lambda: F.cross_entropy(net(x, edges), y), autocast=False)


@model("Recommender, 26 tables")
def recommender(scale):
    rows, batch = scale(200_000, 50), scale(8192, 4)
    top = scale.build(lambda: nn.Sequential(nn.Linear(26 * 64, 1024), nn.ReLU(), nn.Linear(1024, 1)))
    tables = scale.build(lambda: nn.ModuleList(nn.Embedding(rows, 64) for _ in range(26)))

    def loss(ids, clicks):
        features = torch.cat([table(column) for table, column in zip(tables, ids)], 1)
        return F.binary_cross_entropy_with_logits(top(features)[:, 0], clicks)

    return scale.training(
        nn.ModuleList([top, tables]), loss, scale.feed(torch.randint(rows, (26, batch)), torch.rand(batch))
    )


@model("Faster R-CNN", "torchvision")
def faster_rcnn(scale):
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    side = scale(800, 64)
    net = fasterrcnn_resnet50_fpn(weights_backbone=None, min_size=side, max_size=side).to(scale.device).train()
    images, corners = scale.build(lambda: (list(torch.rand(scale(4, 1), 3, side, side)), torch.rand(8, 2) * side / 2))
    target = {
        "boxes": torch.cat([corners, corners + side / 4], 1),
        "labels": torch.randint(1, 91, (8,)).to(scale.device),
    }
    return scale.training(net, lambda: sum(net(images, [target] * len(images)).values()))
