"""Modules that are converted, copied or rewritten, and layers whose ops have fallbacks."""

import copy
import io
import pickle

import torch
from torch import nn

from .rows import CPU, correct_program
from .training import Classifier, descend, train


@correct_program(since=(2, 4))
def test_converting_a_trained_model_by_swapping(run):
    model = run.place(Classifier())
    train(run, model)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
        model.load_state_dict(Classifier().state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return train(run, model)


@correct_program(since=(2, 4))
def test_swapping_a_parameter_and_an_input(run):
    table, ids = nn.Parameter(run.randn(10, 4)), run.ids(10, 3)
    descend(run, table[ids].sum(), table)
    torch.utils.swap_tensors(table, nn.Parameter(run.randn(20, 4)))
    torch.utils.swap_tensors(ids, run.ids(20, 5))
    descend(run, table[ids].sum(), table)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@correct_program(cases={"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))})
def test_training_a_copy_of_a_trained_model(run, duplicate):
    model, optimizer = duplicate(train(run, run.place(Classifier())))
    return train(run, model, optimizer=optimizer), duplicate(run.randn(3, 4).t()[1:].softmax(0))


@correct_program()
def test_a_checkpoint_holds_nothing_of_the_guards(run):
    model, optimizer = train(run, run.place(Classifier()))
    activation = model(run.ids(10, 4, 5)).detach()
    return b"torchguard" in saved([model, optimizer, activation, activation.storage()])


@correct_program(since=(1, 10))
def test_lazy_modules(run):
    model = nn.Sequential(Classifier(), nn.LazyBatchNorm1d(), nn.LazyLinear(3)).to(run.device)
    return train(run, model)


@correct_program(since=(1, 10))
def test_a_lazy_module_that_is_never_called(run):
    model, unused = run.place(Classifier()), nn.LazyLinear(3)
    train(run, model, optimizer=torch.optim.Adam([*model.parameters(), *unused.parameters()]))
    return model


REWRITES = {
    "weight_norm": lambda layer: nn.utils.parametrizations.weight_norm(layer),
    "spectral_norm": lambda layer: nn.utils.parametrizations.spectral_norm(layer),
    "orthogonal": lambda layer: nn.utils.parametrizations.orthogonal(layer, orthogonal_map="cayley"),
}


@correct_program(since=(2, 4), devices=CPU, cases=REWRITES)
def test_a_parametrization(run, rewrite):
    model = Classifier()
    rewrite(model.head)
    return train(run, model)


@correct_program()
def test_pruning(run):
    from torch.nn.utils import prune

    model = run.place(Classifier())
    prune.random_unstructured(model.head, "weight", 0.5)
    return train(run, model)


@correct_program()
def test_tied_weights_that_are_renormalized(run):
    model = nn.Sequential(nn.Embedding(10, 4, max_norm=1.0), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    return train(run, run.place(model), lambda ids: model(ids).mean(1))


@correct_program(cases={"contiguous": torch.contiguous_format, "channels_last": torch.channels_last})
def test_a_convolutional_network(run, memory_format):
    layers = [nn.ReflectionPad2d(1), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AvgPool2d(2)]
    layers += [nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False), nn.AdaptiveAvgPool2d(2)]
    model = run.place(nn.Sequential(*layers))
    images = run.randn(2, 3, 4, 4).contiguous(memory_format=memory_format).requires_grad_()
    descend(run, run.record(model(images)).square().sum(), images, *model.parameters())


@correct_program(devices=CPU)
def test_an_lstm_on_packed_sequences(run):
    lstm = nn.LSTM(3, 4, num_layers=2, dropout=0.5)
    packed = nn.utils.rnn.pack_sequence([run.randn(2, 3), run.randn(4, 3)], enforce_sorted=False)
    descend(run, nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])[0].sum(), *lstm.parameters())


@correct_program()
def test_a_transformer_layer_with_a_mask_and_dropout(run):
    layer, mask = run.place(nn.TransformerEncoderLayer(8, 2, 8)), torch.full((3, 3), -float("inf")).triu(1)
    descend(run, layer(run.randn(3, 2, 8), run.place(mask))[..., 0].sum(), *layer.parameters())


@correct_program()
def test_sampling(run):
    logits = run.leaf(4, 3)
    policy = torch.distributions.Categorical(logits=logits)
    actions, chances = policy.sample(), policy.probs.detach()
    descend(run, -policy.log_prob(actions).sum(), logits)
    return actions, torch.bernoulli(chances), torch.poisson(chances), torch.normal(chances, chances)
