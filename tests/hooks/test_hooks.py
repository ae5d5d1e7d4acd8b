"""The hooks see what they should, and break nothing else."""

import copy
import io
import pickle
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchguard
from torchguard import hooks, rules
from torchguard.runtime import internals

from .. import extension
from ..support import RELEASE, WITH_FRONT, before, output_of, python, python_entries, refusal, since

SCORES, GOOD, BAD = torch.linspace(0, 1, 6).view(2, 3), torch.tensor([0, 2]), torch.tensor([0, 7])
torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 3)

    def forward(self, ids):
        x = self.embedding(ids)
        square = x.t() @ x + torch.eye(3, device=x.device)
        return (
            F.cross_entropy(x, ids)
            + torch.cdist(x, x, p=1.0).sum()
            + torch.inverse(square).sum()
            + square.inverse().sum()
        )


@since(2, 4)
def test_every_hooked_op_exists():
    missing = {
        name for name in rules.by_op(rules.RULES) if "::" not in name and internals.dispatch.find_op(name) is None
    }
    too_new = {"_grouped_mm", "_scaled_grouped_mm", "_scaled_dot_product_cudnn_attention_backward"}
    too_new.add("_fused_adagrad_.tensor_lr")
    assert missing <= {"cholesky", "cholesky.out", *(too_new if RELEASE < (2, 9) else ())}


@since(2, 4)
def test_a_rule_that_is_skipped_everywhere_has_no_hook():
    def is_hooked(op):
        return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "BackendSelect")

    torchguard.enable(skip=["index", "embedding"])
    assert is_hooked("gather") and not is_hooked("index.Tensor")
    assert is_hooked("embedding")  # or the rule for index_select, which it calls, would check in its place
    with torchguard.guard():
        assert is_hooked("index.Tensor")
    torchguard.uninstall()
    torchguard.enable(skip="indexing")
    assert not is_hooked("embedding")


@since(2, 4)
@pytest.mark.cuda
def test_python_is_entered_no_more_than_it_must_be():
    x, ids = torch.zeros(64, 64, device="cuda", requires_grad=True), torch.zeros(4, 16, dtype=torch.long).cuda()
    torchguard.enable()
    assert python_entries(lambda: F.embedding(ids, x)) <= 3  # its kernel calls index_select, and that gather
    assert python_entries(lambda: F.interpolate(x[None, None], (9, 9), mode="bilinear")) == (0 if WITH_FRONT else 1)
    assert python_entries(lambda: F.relu(F.linear(x, x))) == 0


def test_an_op_cannot_have_two_rules():
    first = rules.RULES[0]
    with pytest.raises(ValueError, match="has two rules"):
        rules.by_op([first, copy.copy(first)])


HEAVY = """
    import sys, torch
    before = set(sys.modules)
    import torchguard
    torchguard.enable()
    with torchguard.guard():
        torch.nn.functional.cross_entropy(torch.zeros(1, 1), torch.zeros(1).long())
    {}
    compiler = {{"torch._dynamo", "torch._inductor"}} - before
    print(torch.cuda.is_initialized(), any(name in sys.modules for name in compiler))
"""


@pytest.mark.cuda
@pytest.mark.slow
def test_enabling_starts_neither_cuda_nor_the_compiler():
    assert output_of(HEAVY.format("")) == "False False"
    control = "from tests.support import empty; empty(1)" + ("; import torch._dynamo" if RELEASE >= (2, 2) else "")
    assert output_of(HEAVY.format(control)) == f"True {RELEASE >= (2, 2)}"


@pytest.mark.slow
def test_importing_does_not_import_torch():
    code = "import sys, torchguard; print('torch' in sys.modules); torchguard.enable(); print('torch' in sys.modules)"
    assert output_of(code, fresh=True).split() == ["False", "True"]


def test_switching_on_and_off_while_other_threads_run_ops():
    stop, outcomes = threading.Event(), set()

    def work():
        while not stop.is_set():
            try:
                F.cross_entropy(SCORES, BAD)
            except IndexError as error:
                outcomes.add(isinstance(error, torchguard.GuardError))

    torchguard.enable()
    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for turn in range(400):
        torchguard.disable() if turn % 2 else torchguard.enable()
        with torchguard.guard():
            stop.wait(0.001)
    stop.set()
    for thread in threads:
        thread.join()
    assert outcomes == {True, False}


def test_pickle_and_deepcopy_keep_working():
    net = Net()
    expected = net(GOOD)
    torchguard.enable()
    assert all(torch.equal(each(GOOD), expected) for each in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net)))


@torchscript
def test_script_and_trace_keep_working():
    net = Net()
    expected = net(GOOD)
    torchguard.enable()
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(net), saved)
    saved.seek(0)
    assert all(torch.allclose(each(GOOD), expected) for each in (torch.jit.load(saved), torch.jit.trace(net, GOOD)))


PUBLIC = ["torch.inverse", "torch.embedding", "torch.nn.functional.pdist", "torch.linalg.inv", "torch.Tensor.inverse"]
PUBLIC += ["torch.sparse_coo_tensor", "torch._assert_async"]


@pytest.mark.parametrize("name", [name for name in PUBLIC if internals.names.lookup(name)])
def test_functions_copy_and_pickle_as_before(name):
    original = internals.names.lookup(name)

    def outcome(action, function):
        try:
            return action(function)
        except (TypeError, pickle.PicklingError):
            return "it cannot"

    def round_trip(function):
        return pickle.loads(stored := pickle.dumps(function)), b"torchguard" in stored

    expected = outcome(round_trip, original)
    torchguard.enable()
    current = internals.names.lookup(name)
    assert current == original and {original: 1}[current] and current.__name__ == original.__name__
    assert (outcome(copy.copy, current), outcome(copy.deepcopy, current)) == (original, original)
    assert outcome(round_trip, current) == expected


@before(2, 4)
def test_uninstall_puts_back_the_very_same_objects():
    sources = [source for source, *_ in hooks.layer.present()]
    originals, class_before = list(map(internals.names.lookup, sources)), dict(vars(torch.Tensor))
    torchguard.enable()
    assert not any(internals.names.lookup(source) is original for source, original in zip(sources, originals))
    torchguard.uninstall()
    assert all(internals.names.lookup(source) is original for source, original in zip(sources, originals))
    assert dict(vars(torch.Tensor)) == class_before


@since(2, 4)
def test_uninstall_leaves_no_kernel_and_an_op_with_no_rule_never_has_one():
    def is_hooked(op):
        return torch._C._dispatch_has_kernel_for_dispatch_key(op, "BackendSelect")

    torchguard.enable()
    assert is_hooked("aten::gather") and not is_hooked("aten::add.Tensor")
    torchguard.uninstall()
    assert not is_hooked("aten::gather")


@since(2, 4)
def test_early_imports_and_vmap_are_seen():
    early = torch.gather
    assert refusal(early, SCORES[0], 0, BAD).value == 7
    assert refusal(torch.vmap(F.embedding, (0, None)), BAD[:, None], SCORES).value == 7


@since(2, 4)
@torchscript
def test_torchscript_is_seen():
    scripted = torch.jit.script(Net())
    with torchguard.guard(), pytest.raises(RuntimeError, match=r"input\[1\] is 7"):
        scripted(BAD)


@since(1, 7)
def test_a_subclass_sees_none_of_the_guards_own_ops(check_first):
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "__name__", function))
            return super().__torch_function__(function, types, args, kwargs or {})

    def calls():
        scores, target = SCORES.as_subclass(Logged), GOOD.as_subclass(Logged)
        seen.clear()
        assert type(F.cross_entropy(scores, target)) is Logged
        return list(seen)

    plain = calls()
    torchguard.enable()
    assert calls() == plain != []


@since(2, 4)
def test_modes_see_the_same_ops(device, check_first):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Logged(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    net, ids, runs = Net().to(device), GOOD.to(device), []
    for block in (torchguard.paused(), torchguard.guard()):
        seen = []
        with block as report, Logged():
            torch.autograd.grad(net(ids), net.embedding.weight)
        runs.append(seen)
    assert runs[0] == runs[1] and report.checks["embedding"] == 1


@since(2, 4)
def test_python_numbers_still_promote_as_numbers():
    torchguard.enable()
    x = torch.ones(3, dtype=torch.half)
    x[GOOD] = 2
    assert (x.index_fill(0, GOOD, 2.5) * 2).dtype == torch.normal(0.0, x).dtype == torch.half
    assert x.tolist() == [2, 1, 2]


@since(1, 10)
def test_fx_traces_the_same_graph():
    import torch.fx

    def graph():
        return torch.fx.symbolic_trace(lambda x: torch.inverse(x).inverse() + F.cross_entropy(x, x)).code

    plain = graph()
    torchguard.enable()
    assert graph() == plain


@since(2, 4)
def test_an_index_made_in_a_custom_backward_is_checked(device):
    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad.index_add_(0, BAD.to(device), grad))

    torchguard.enable()
    with pytest.raises(torchguard.InvalidInputError):
        Faulty.apply(SCORES.to(device).clone().requires_grad_()).backward(SCORES.to(device).clone())


@since(2, 4)
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="builds a Linux library")
def test_uninstall_is_the_way_out_for_an_extension_that_holds_the_gil(tmp_path):
    code = f"""if 1:
        import ctypes, faulthandler, torch, torchguard
        call = ctypes.PyDLL({str(extension.build("threaded", tmp_path))!r}).select_on_another_thread
        for way_out in (torchguard.uninstall, torchguard.disable):
            torchguard.enable()
            way_out()
            print(way_out.__name__, flush=True)
            faulthandler.dump_traceback_later(5, exit=True)
            call()
            print("returned", flush=True)
    """
    assert python("-c", code).stdout.split() == ["uninstall", "returned", "disable"]


def build_sparse(indices: torch.Tensor, values: torch.Tensor):
    return torch.sparse_coo_tensor(indices, values, [3]).to_dense()


@since(2, 4)
@torchscript
def test_a_wrapped_constructor_still_scripts():
    torchguard.enable()
    assert torch.jit.script(build_sparse)(GOOD[None], torch.ones(2)).tolist() == [1, 0, 1]


@pytest.mark.cuda
@since(2, 4)
def test_a_compiler_forgets_a_hook_that_is_uninstalled(fresh_compiler):
    def gives_a_gradient():
        torch._dynamo.reset()
        norm = torch.nn.LayerNorm(4).cuda()
        output = torch.compile(lambda x: norm(x) + x, backend="aot_eager")(torch.ones(2, 4).cuda().requires_grad_())
        output.sum().backward()
        return norm.weight.grad is not None

    with torchguard.guard():
        assert gives_a_gradient()
    torchguard.uninstall()
    assert gives_a_gradient()
