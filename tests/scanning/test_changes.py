"""`scan` puts back what its step has changed, and touches nothing else."""

import contextlib
import copy
import gc
import threading

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from torchguard import scan
from torchguard.scanning import changes

from ..programs.comparison import changed_values
from ..programs.snapshots import leaves, snapshot
from ..programs.test_tracing import has_torchscript
from ..support import since

pytestmark = pytest.mark.filterwarnings("ignore")


def loader():
    return DataLoader([(torch.randn(4), 7 if at == 21 else 0) for at in range(40)], 8)


def scanned(model, device="cpu"):
    return scan(loader(), lambda batch: F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))).samples


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.weight = change, nn.Parameter(torch.ones(4, 4))
        self.register_buffer("queue", torch.zeros(64, 4))
        self.plain, self.position = torch.zeros(4), 0

    def forward(self, x):
        self.change(self, x)
        return x


def enqueue(model, x):
    model.queue[model.position : model.position + len(x)] = x
    model.position = (model.position + 5) % 50


def in_inference_mode(model, x):
    with torch.inference_mode():
        F.batch_norm(x.repeat(2, 1), model.queue[0], model.queue[1], training=True)


def cache_and_average(model, x):
    if not hasattr(model, "positions"):
        model.register_buffer("positions", torch.arange(4.0))
    model.criterion, model.plain = nn.MSELoss(), model.plain + x.mean(0)


MODELS = {
    "new members beside an average": lambda: Changing(cache_and_average),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "an observer": lambda: torch.quantization.PerChannelMinMaxObserver(1),
    "through data": lambda: Changing(lambda model, x: model.weight.data[0].lerp_(x.mean(0), 0.5)),
    "data bound anew": lambda: Changing(lambda model, x: setattr(model.weight, "data", model.weight * 2)),
    "a buffer bound anew": lambda: Changing(lambda model, x: model.register_buffer("queue", x.clone())),
    "an attribute written to": lambda: Changing(lambda model, x: model.plain.copy_(x.sum(0))),
    "an attribute bound anew": lambda: Changing(lambda model, x: setattr(model, "plain", x)),
    "a gradient": lambda: Changing(torch.enable_grad()(lambda model, x: (model.weight * x.sum()).sum().backward())),
    "a conversion": lambda: Changing(lambda model, x: model.double()),
    "a queue": lambda: Changing(enqueue),
    "inference mode": lambda: Changing(in_inference_mode),
}


def state_of(model):
    parts = [
        (module, {name: own for name, own in vars(module).items() if type(own) in (torch.Tensor, int, bool)})
        for module in model.modules()
    ]
    return {path: snapshot(leaf) if torch.is_tensor(leaf) else leaf for path, leaf in leaves(parts, "model")}


@pytest.mark.parametrize("name", MODELS)
def test_what_the_step_changed_is_put_back(name):
    if name == "inference mode" and not hasattr(torch, "inference_mode"):
        pytest.skip("needs inference mode")
    model = MODELS[name]()
    control, before = copy.deepcopy(model), state_of(model)
    with torch.no_grad():
        control(torch.randn(8, 4))
    assert list(changed_values(before, state_of(control)))
    assert scanned(model) == (21,)
    assert not list(changed_values(before, state_of(model)))


@since(2, 4)
def test_on_each_device(device):
    model = nn.BatchNorm1d(4).to(device)
    assert scanned(model, device) == (21,) and model.running_mean.tolist() == [0] * 4


@since(2, 4)
def test_a_lazy_module_is_left_as_if_it_had_just_been_initialized():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    assert scanned(model) == (21,) and model[0].in_features == 4 and model[0].weight.std() > 0
    assert [buffer.tolist() for buffer in model[1].buffers()] == [[0] * 4, [1] * 4, 0]


class SelfBuilding(nn.Module):
    """As the lazy layers of PyG are, which do without torch's mixin."""

    def __init__(self):
        super().__init__()
        self.weight, self.norms = nn.parameter.UninitializedParameter(), nn.ModuleList()
        self.hook = self.register_forward_pre_hook(self.build)

    def build(self, _, inputs):
        self.weight.materialize(inputs[0].shape[1:])
        nn.init.ones_(self.weight)
        self.norms.append(nn.BatchNorm1d(4))
        self.hook.remove()
        del self.hook

    def forward(self, x):
        return self.norms[0](x * self.weight)


@since(2, 4)
def test_a_lazy_module_of_any_class_stays_initialized():
    model = nn.Sequential(SelfBuilding(), nn.BatchNorm1d(4))
    assert scanned(model) == (21,) and model[0].weight.tolist() == [1] * 4 and not hasattr(model[0], "hook")
    assert model[0].norms[0].num_batches_tracked == 0 and model[1].num_batches_tracked == 0 and scanned(model) == (21,)


@since(2, 4)  # earlier, a hook may not remove itself
def test_hooks_are_put_back_in_their_order_and_new_ones_taken_off():
    model, calls = nn.Linear(4, 3), []

    def once(module, inputs):
        calls.append("once")
        handle.remove()
        module.register_forward_hook(lambda *_: calls.append("new"))

    handle = model.register_forward_pre_hook(once)
    model.register_forward_pre_hook(lambda *_: calls.append("always"))
    assert scanned(model) == (21,) and "new" in calls
    calls.clear()
    model(torch.ones(4))
    assert calls == ["once", "always", "new"]


@contextlib.contextmanager
def scanning_on_another_thread():
    has_begun, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=scan, args=[loader(), lambda batch: (has_begun.set(), may_end.wait())])
    thread.start()
    has_begun.wait()
    try:
        yield lambda: (may_end.set(), thread.join())
    finally:
        may_end.set()
        thread.join()


def test_scans_that_overlap_take_their_wrappers_off():
    before = dict(vars(nn.Module)), torch.Tensor.data
    with scanning_on_another_thread() as end_the_first, scanning_on_another_thread():
        end_the_first()
        assert dict(vars(nn.Module)) != before[0]
    assert (dict(vars(nn.Module)), torch.Tensor.data) == before


@since(2, 4)
def test_another_thread_can_compile_a_module_that_sets_attributes(fresh_compiler):
    model = Counting()
    with scanning_on_another_thread():
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2, 4))
    assert model.total.tolist() == [2] * 4


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total = self.total + x.sum(0)
        return x


@since(2, 4)
@has_torchscript
def test_a_scripted_module():
    model = torch.jit.script(Counting())
    assert scanned(lambda x: model.eval()(x)) == (21,) and model.training and not model.total.any()
    model(torch.ones(1, 4))
    assert model.total.all()


@since(2, 4)
def test_only_what_was_written_is_copied_and_a_batch_is_not_kept(monkeypatch):
    model, copied, most_at_once = Changing(lambda model, x: model.queue[3].add_(x.mul_(1)[0])), set(), []
    undo = changes.Changes.undo

    def noting(self):
        copied.update(tuple(saved.shape) for _, saved in self._copies.values())
        most_at_once.append(len(self._copies))
        undo(self)

    monkeypatch.setattr(changes.Changes, "undo", noting)
    scan(DataLoader(torch.randn(400, 4), 8), lambda x: (model(x) + model.weight[0]).add_(1).sum())
    assert (4,) in copied <= {(4,), (8, 4)} and max(most_at_once) <= 2


def test_a_weight_that_is_mapped_read_only_is_not_written(tmp_path):
    numpy.save(tmp_path / "weight.npy", numpy.ones((3, 4), "float32"))
    model = nn.Linear(4, 3)
    model.weight.data = torch.from_numpy(numpy.load(tmp_path / "weight.npy", mmap_mode="r"))
    assert scanned(nn.Sequential(model, nn.BatchNorm1d(3))) == (21,)


def test_what_another_thread_does_meanwhile_is_kept():
    own, other = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def train():
        other(torch.randn(8, 4))
        other.weight.data = other.weight.data + 1
        other.eval()

    def step(batch):
        if other.training:
            thread = threading.Thread(target=train)
            thread.start()
            thread.join()
        return own(batch[0]).sum()

    scan(loader(), step)
    assert (own.num_batches_tracked, other.num_batches_tracked, other.weight[0], other.training) == (0, 1, 2, False)


def test_it_searches_no_heap_and_takes_its_wrappers_off(monkeypatch):
    before = dict(vars(nn.Module)), torch.Tensor.data
    monkeypatch.setattr(gc, "get_objects", lambda: pytest.fail("the heap was searched"))
    assert scanned(nn.BatchNorm1d(4)) == (21,)
    monkeypatch.undo()
    assert (dict(vars(nn.Module)), torch.Tensor.data) == before


@since(2, 4)
def test_another_threads_compiled_model_stays_compiled(fresh_compiler):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    runs, graphs = [], []
    model = torch.compile(
        Net(4, 3), backend=lambda graph, _: graphs.append(graph) or (lambda *args: runs.append(1) or graph(*args))
    )

    def step(batch):
        thread = threading.Thread(target=model, args=[torch.ones(4)])
        thread.start()
        thread.join()

    model(torch.ones(4))
    scan(loader(), step)
    assert (len(graphs), len(runs)) == (1, 6)


@since(2, 4)
def test_it_uses_up_no_recompiles(fresh_compiler):
    graphs, layer = [], nn.Linear(4, 3)
    model = torch.compile(lambda x: layer(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert scanned(model) == (21,) and not graphs
    model(torch.ones(8, 4))
    assert len(graphs) == 1


def loaded(folder):
    torch.save(torch.full((2,), 4.0), folder / "saved.pt")
    return torch.load(folder / "saved.pt")


MAKERS = {
    "tensor": lambda folder: torch.tensor([4.0, 4.0]),
    "numpy": lambda folder: torch.from_numpy(numpy.full(2, 4.0)),
    "copy": lambda folder: copy.deepcopy(torch.full((2,), 4.0)),
    "file": loaded,
}


@since(2, 4)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MAKERS)
def test_a_tensor_that_the_step_makes_at_its_first_use_stays_as_it_was_made(name, tmp_path):
    cache = []
    scan(loader(), lambda batch: cache or cache.append(MAKERS[name](tmp_path).div_(2)))
    assert cache[0].tolist() == [2, 2]


def test_so_does_a_copy_of_a_model():
    model, cache = nn.Linear(2, 2), []
    scan(loader(), lambda batch: cache or cache.append(copy.deepcopy(model).eval().double()))
    assert not cache[0].training and cache[0].weight.dtype == torch.float64
    assert cache[0].weight.float().equal(model.weight) and model.training


@pytest.mark.parametrize(
    "freeze", [nn.Module.requires_grad_, lambda model, on: setattr(model.weight, "requires_grad", on)]
)
def test_a_model_that_the_step_freezes_is_thawed(freeze):
    model, seen = nn.Linear(2, 2), []
    scan(loader(), lambda batch: (freeze(model, False) and None) or seen.append(model.weight.requires_grad))
    assert model.weight.requires_grad and not any(seen) and seen
