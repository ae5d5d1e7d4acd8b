"""torch.func. Its transforms wrap tensors, and a wrapper has no storage."""

import torch
from torch.nn import functional

from .rows import correct_program
from .training import Classifier, batch, descend


def picked(x, ids):
    return (x.softmax(0).gather(0, ids) * x[ids]).sum()


TRANSFORMS = {
    "grad": lambda x, ids: torch.func.grad(picked)(x, ids),
    "jacrev": lambda x, ids: torch.func.jacrev(picked)(x, ids),
    "jacfwd": lambda x, ids: torch.func.jacfwd(picked)(x, ids),
    "hessian": lambda x, ids: torch.func.hessian(picked)(x, ids),
    "jvp": lambda x, ids: torch.func.jvp(lambda x: picked(x, ids), (x,), (x.detach(),))[1],
    "vjp": lambda x, ids: torch.func.vjp(lambda x: picked(x, ids), x)[1](x.sum())[0],
    "vmap_of_values": lambda x, ids: torch.vmap(picked, (0, None))(x.repeat(2, 1), ids),
    "vmap_of_ids": lambda x, ids: torch.vmap(picked, (None, 0))(x, ids.repeat(2, 1)),
    "vmap_of_sampling": lambda x, _: x[
        torch.vmap(torch.multinomial, (0, None), randomness="different")(x[None] ** 2, 1)
    ],
    "functionalize": lambda x, ids: torch.func.functionalize(lambda x: x.clone().index_fill_(0, ids, 2.0))(x),
}


@correct_program(since=(2, 4), cases=TRANSFORMS)
def test_a_transform(run, transform):
    x = run.leaf(5)
    descend(run, run.record(transform(x, run.ids(5, 3))).sum(), x)


@correct_program(since=(2, 4))
def test_a_gradient_for_each_sample(run):
    model = run.place(Classifier())

    def loss_of(parameters, ids, label):
        return functional.cross_entropy(torch.func.functional_call(model, parameters, ids[None]), label[None])

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    gradients = torch.vmap(torch.func.grad(loss_of), (None, 0, 0))(parameters, *batch(run))
    for name, parameter in model.named_parameters():
        parameter.grad = gradients[name].mean(0)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return gradients, model


@correct_program(since=(2, 4))
def test_an_ensemble(run):
    models, (ids, labels) = [run.place(Classifier()) for _ in range(2)], batch(run)
    stacked, _ = torch.func.stack_module_state(models)
    logits = torch.vmap(lambda parameters: torch.func.functional_call(models[0], parameters, ids))(stacked)
    descend(run, functional.cross_entropy(logits.mean(0), labels), *stacked.values())


@correct_program(since=(2, 4))
def test_forward_mode(run):
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        return forward_ad.unpack_dual(picked(forward_ad.make_dual(run.randn(5), run.randn(5)), run.ids(5, 3)))


@correct_program(since=(2, 4))
def test_a_vectorized_jacobian(run):
    ids = run.ids(5, 3)
    return torch.autograd.functional.jacobian(lambda x: x.softmax(0)[ids], run.randn(5), vectorize=True)
