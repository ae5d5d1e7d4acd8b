"""Checkpoints, hooks, and backward passes of unusual kinds."""

import functools

import torch
from torch.nn import functional
from torch.utils import checkpoint

from .rows import CPU, correct_program
from .training import Classifier, batch, descend, train


def train_checkpointed(run, **options):
    model, scale = run.place(Classifier()), run.leaf(1)

    def with_dropout(ids, scale):
        return functional.dropout(model(ids) * scale)

    return train(run, model, lambda ids: checkpoint.checkpoint(with_dropout, ids, scale, **options)), scale


@correct_program()
def test_the_default_checkpoint(run):
    """It is reentrant, and later releases want that said."""
    return train_checkpointed(run, **({} if torch.__version__.startswith("1.") else {"use_reentrant": True}))


@correct_program(since=(2, 4))
def test_a_checkpoint_that_is_not_reentrant(run):
    return train_checkpointed(run, use_reentrant=False)


@correct_program(since=(2, 5), cases={"saves_lookups": "embedding", "saves_reductions": "aminmax"})
def test_a_selective_checkpoint(run, name):
    """It replays saved results by counting ops, so one op more in either pass would upset it."""
    saved = [getattr(torch.ops.aten, name).default, torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    return train_checkpointed(run, use_reentrant=False, context_fn=contexts)


@correct_program(since=(1, 10))
def test_saved_tensor_hooks_see_the_same_tensors(run):
    events = []

    def pack(tensor):
        events.append(f"pack {tuple(tensor.shape)}")
        return tensor.detach().clone()

    def unpack(tensor):
        events.append(f"unpack {tuple(tensor.shape)}")
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return train(run, run.place(Classifier())), events


@correct_program(since=(1, 10))
def test_offloading_saved_tensors(run):
    with torch.autograd.graph.save_on_cpu():
        return train(run, run.place(Classifier()))


@correct_program()
def test_a_gradient_penalty(run):
    x, weight, ids = run.leaf(4, 5), run.leaf(5), run.ids(5, 4, 2)
    (gradient,) = torch.autograd.grad((x * weight).softmax(1).gather(1, ids).sum(), x, create_graph=True)
    descend(run, run.record(gradient).view(-1).square().sum(), x, weight)


@correct_program()
def test_backward_twice_and_from_a_vector(run):
    x = run.leaf(5)
    picked = x.exp()[run.ids(5, 3)]
    picked.backward(run.randn(3), retain_graph=True)
    torch.autograd.backward([picked.sum(), picked.mean()])
    return x


@correct_program(since=(2, 4))
def test_backward_from_a_gradient_edge(run):
    x = run.leaf(5)
    loss = x[run.ids(5, 3)].sum()
    torch.autograd.backward(tensors=loss, inputs=[torch.autograd.graph.get_gradient_edge(x)])
    return x


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context, table, ids):
        context.save_for_backward(table, ids)
        return table.index_select(0, ids)

    @staticmethod
    def backward(context, gradient):
        table, ids = context.saved_tensors
        return torch.zeros_like(table).index_add_(0, ids, gradient), None


@correct_program()
def test_a_custom_function(run):
    table = run.leaf(10, 4)
    descend(run, Lookup.apply(table, run.ids(10, 1)).sum(), table)


@correct_program(since=(2, 4))
def test_optimizers_that_step_inside_backward(run):
    model, (ids, labels) = run.place(Classifier()), batch(run)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda ready: torch.optim.SGD([ready], lr=0.1).step())
    functional.cross_entropy(model(ids), labels).backward()
    return model


@correct_program(since=(1, 10))
def test_hooks_run_as_often(run):
    model, calls = run.place(Classifier()), []
    model.register_forward_pre_hook(lambda *_: calls.append("before"))
    model.norm.register_forward_hook(lambda *_: calls.append("forward"))
    model.head.register_full_backward_hook(lambda *_: calls.append("backward"))
    model.head.bias.register_hook(lambda _: calls.append("gradient"))
    return train(run, model), calls


@correct_program()
def test_anomaly_detection(run):
    with torch.autograd.detect_anomaly():
        return train(run, run.place(Classifier()))


@correct_program(devices=CPU)
def test_gradcheck(run):
    ids = run.ids(3, 2)
    assert torch.autograd.gradcheck(lambda x: x.softmax(0)[ids], [run.leaf(3, dtype=torch.float64)])


@correct_program()
def test_version_counters(run):
    table, ids = run.randn(10, 4), run.ids(10, 1)
    table.index_add_(0, ids, table[ids])
    table[ids] = 0
    return table, table._version, ids._version


@correct_program(since=(1, 10))
def test_inference_mode(run):
    model = run.place(Classifier())
    with torch.inference_mode():
        ids, _ = batch(run)
        logits = model(ids)
        batches = list(torch.utils.data.DataLoader(torch.randn(2, 50_000), 2))
    return logits, logits[ids % 4], batches, train(run, model)


@correct_program()
def test_nan_and_inf_that_never_reach_the_loss(run):
    scores, targets = run.leaf(2, 3), run.place(torch.tensor([[0.5, float("nan"), 0.0]] * 2))
    is_known = targets == targets
    weights = scores.masked_fill(~is_known, -float("inf")).softmax(1)
    descend(run, (weights[is_known] - targets[is_known]).square().sum(), scores)
    return (weights.detach() - targets).mean()


@correct_program()
def test_gradients_whose_norm_overflows(run):
    x = run.leaf(4)
    descend(run, ((x - x.detach()) * 3e38).sum(), x)


@correct_program(since=(2, 4), devices=CPU, cases={name: name for name in ("eig", "eigh", "svd")})
def test_a_decomposition_of_a_complex_matrix(run, name):
    real = run.leaf(3, 3)
    parts = getattr(torch.linalg, name)(torch.complex(real, real.t() * 2))
    descend(run, sum(part.abs().pow(3).sum() for part in parts), real)


@correct_program(since=(2, 4), devices=CPU)
def test_harmless_nans_of_many_kinds(run):
    weight, shared, buffer = run.leaf(2, 2), torch.zeros(2), torch.full((2, 2), float("nan"))
    shared.numpy()[0] = float("nan")
    buffer[:, 0], buffer[:, 1] = weight[0], weight[1]
    ratios = torch._foreach_div([torch.zeros(2), shared], [torch.zeros(2), torch.ones(2)])
    chosen = torch.where(ratios[0].isnan(), buffer, ratios[0]) + shared.log_()
    descend(run, chosen[:, :0].sum() + buffer.sum(), weight)
