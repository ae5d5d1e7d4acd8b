"""Looks for results that depend on the layout, on the CPU: `python -m benchmarks.layouts [op or optimizer ...]`.

Runs PyTorch's own sample calls with their inputs and incoming gradients in other layouts, also with a dimension cut to
size 1, and its optimizers with weights, gradients and state in other layouts. The reference is the contiguous call in
float64. A call counts only if the contiguous one in float32 agrees with it, so that rounding is not taken for a bug.
"""

import contextlib
import inspect
import itertools
import multiprocessing
import resource
import signal
import sys
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch
from torch.testing._internal.common_methods_invocations import op_db

import torchguard
from torchguard.runtime.tensors import map_tensors, tensors_in

SAMPLES_PER_OP = 8
SECONDS_PER_OP = 20
TOLERANCE = 0.02
# These read memory as it lies, leave it unwritten, or draw one number for each place in it.
DEPEND_ON_THE_LAYOUT = ("as_strided", "empty", "resize", "dropout", "rand", "rrelu", "bernoulli", "normal", "uniform")
DEPEND_ON_THE_LAYOUT += ("cauchy", "exponential", "geometric", "gumbel", "multinomial")


def in_order(tensor, order):
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def channels_last(tensor):
    return in_order(tensor, [0, *range(2, tensor.dim()), 1]) if tensor.dim() > 2 else tensor


def with_odd_strides(tensor):
    """The stride of a dimension of size 1 means nothing, but torch picks kernels by it."""
    last = channels_last(tensor)
    return last.as_strided(last.shape, [1 if size == 1 else stride for size, stride in zip(last.shape, last.stride())])


LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels_last": channels_last,
    "odd strides": with_odd_strides,
    "transposed": lambda tensor: in_order(tensor, list(range(tensor.dim()))[::-1]),
    "with gaps": lambda tensor: torch.stack([tensor, tensor + 1], -1)[..., 0],
}
PAIRS = [pair for pair in itertools.product(LAYOUTS, repeat=2) if len({*pair, "contiguous"}) == 2]


def agree(results, expected):
    def is_close(result, wanted):
        result, wanted = (torch.view_as_real(each.to(torch.complex128).resolve_conj()) for each in (result, wanted))
        result, wanted = (each.nan_to_num(7, 1e9, -1e9) for each in (result, wanted))
        return result.shape == wanted.shape and (result - wanted).norm() <= TOLERANCE * wanted.norm() + 1e-3

    return len(results) == len(expected) and all(map(is_close, results, expected))


def variants_of(sample):
    """The call itself, and with its first or its third dimension cut to 1."""
    call = [sample.input, *sample.args], sample.kwargs
    first = next(tensors_in(call[0]))
    yield call
    if sample.kwargs.get("unsafe"):  # torch would not notice that the other arguments no longer fit
        return
    for dim in (dim for dim in (0, 2) if first.dim() > dim + 1 and first.size(dim) > 1):

        def cut(tensor, dim=dim):
            is_alike = tensor is first or tensor.shape == first.shape
            return tensor.narrow(dim, 0, 1) if is_alike else tensor

        yield map_tensors(cut, call[0]), call[1]


def calls_of(info):
    samples = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
    by_form = {}
    for sample in itertools.islice(samples, 200):
        tensors = list(tensors_in([sample.input, *sample.args]))
        if tensors and all(each.numel() and each.layout == torch.strided for each in tensors) and tensors[0].dim() > 1:
            options = [value for value in sample.kwargs.values() if isinstance(value, (str, bool))]
            by_form.setdefault((*(each.dim() for each in tensors), *options), sample)
    by_rank = sorted(by_form.items(), key=lambda pair: -pair[0][0])[:SAMPLES_PER_OP]
    return [call for _, sample in by_rank for call in variants_of(sample)]


def results_of(info, call, dtype, of_inputs="contiguous", of_gradients="contiguous"):
    """The outputs, and then the gradients."""

    def fresh(tensor):
        copy = tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype)
        copy = copy.clone(memory_format=torch.contiguous_format)
        return (copy if copy.dtype == torch.bool else LAYOUTS[of_inputs](copy)).requires_grad_(tensor.requires_grad)

    args, kwargs = map_tensors(fresh, call[0]), {name: map_tensors(fresh, value) for name, value in call[1].items()}
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    torch.manual_seed(0)
    outputs = [each for each in tensors_in([info.op(*args, **kwargs)]) if each.layout == torch.strided]
    roots = [each for each in outputs if each.requires_grad]
    incoming = [LAYOUTS[of_gradients](torch.randn(root.shape).to(root.dtype)) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, incoming, allow_unused=True) if roots and leaves else ()
    return [each.detach().to_dense() for each in (*outputs, *gradients) if each is not None]


def report(name, how, run, expected):
    with torchguard.guard():
        verdict = "right" if agree(run(), expected) else "WRONG"
    print(f"{name:<44}{how:<72}guarded: {verdict}", flush=True)


def sweep_op(position):
    """Print the first wrong call in each pair of layouts; return whether any call could be compared."""
    info, reported, was_compared = op_db[position], set(), False
    name = ".".join(filter(None, [info.name, info.variant_test_name]))
    for call in calls_of(info):
        with contextlib.suppress(Exception):  # torch rejects the call, or this layout
            expected = results_of(info, call, torch.float64)
            if not agree(results_of(info, call, torch.float32), expected):
                continue
            was_compared = True
            for pair in (pair for pair in PAIRS if pair not in reported):
                with contextlib.suppress(Exception):

                    def run(call=call, pair=pair):
                        return results_of(info, call, torch.float32, *pair)

                    if not agree(run(), expected):
                        reported.add(pair)
                        shape = list(next(tensors_in(call[0])).shape)
                        report(name, f"{shape}: inputs {pair[0]}, gradients {pair[1]}", run, expected)
    return was_compared


def trained(kind, dtype, of_weight="contiguous", of_gradient="contiguous", later="contiguous", **options):
    """How far three steps move a weight. After the first it is laid out anew, and its state is not."""
    torch.manual_seed(0)
    start, *gradients = torch.randn(4, *((8, 8) if kind.__name__ == "Muon" else (8, 4, 3))).bfloat16().to(dtype)
    weight = torch.nn.Parameter(LAYOUTS[of_weight](start.clone()))
    momentum = {"momentum": 0.9} if "momentum" in inspect.signature(kind).parameters else {}
    optimizer = kind([weight], lr=0.5, **momentum, **options)
    for step, gradient in enumerate(gradients):
        weight.grad = LAYOUTS[of_gradient](gradient.clone())
        optimizer.step()
        if not step and later != "contiguous":
            weight.data = LAYOUTS[later](weight.data.contiguous())
    return [weight.detach().double() - start.double()]


def sweep_optimizer(name):
    kind, was_compared = getattr(torch.optim, name), False
    ways = [{}, *({way: True} for way in ("foreach", "fused") if way in inspect.signature(kind).parameters)]
    cases = [{place: layout} for place in ("of_weight", "of_gradient", "later") for layout in list(LAYOUTS)[1:]]
    for way, case in itertools.product(ways, [*cases, {"dtype": torch.bfloat16}, {"dtype": torch.float16}]):
        with contextlib.suppress(Exception):
            expected, usual = trained(kind, torch.float64), {"dtype": case.get("dtype", torch.float32)}
            if agree(trained(kind, **usual), expected):
                was_compared = True

                def run(options={**usual, **case, **way}):  # noqa: B006
                    return trained(kind, **options)

                if not agree(run(), expected):
                    report(name, str({**way, **case}), run, expected)
    return was_compared


def outcome_of(sweep, subject):
    """Runs in a worker, since a kernel that misreads a layout may crash."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(SECONDS_PER_OP)
    try:
        return "swept" if sweep(subject) else "no call could be compared"
    finally:
        signal.alarm(0)


def subjects():
    for name, kind in vars(torch.optim).items():
        if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer":
            yield name, sweep_optimizer, name
    for position, info in enumerate(op_db):
        is_exempt = any(word in info.name for word in DEPEND_ON_THE_LAYOUT) and "normalize" not in info.name
        if torch.float32 in info.supported_dtypes("cpu") and not is_exempt:
            yield info.name, sweep_op, position


def new_worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def main():
    print(f"torch {torch.__version__} on the CPU", flush=True)
    outcomes, worker = {}, new_worker()
    for name, sweep, subject in subjects():
        if name in sys.argv[1:] or not sys.argv[1:]:
            try:
                outcome = worker.submit(outcome_of, sweep, subject).result()
            except BrokenProcessPool:
                outcome, worker = "cut short", new_worker()
            outcomes.setdefault(outcome, []).append(name)
    for outcome, names in outcomes.items():
        print(f"\n{outcome}: {len(names)}", *([] if outcome == "swept" else dict.fromkeys(names)))


if __name__ == "__main__":
    main()
