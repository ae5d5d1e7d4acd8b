"""One row for each form of each value rule: a call, a value that is fine in it, and one that is not."""

from typing import Any, Callable, NamedTuple

import pytest
import torch
import torch.nn.functional as F

import torchguard

from .support import RELEASE

NAN, INF = float("nan"), float("inf")


class Tensors:
    """Makes a case's tensors on one device, and remembers those that the call may write to."""

    def __init__(self, device):
        self.device = device
        self.written = []

    def __call__(self, *values, dtype=None):
        return torch.tensor(values, dtype=dtype).to(self.device)

    def data(self, *shape):
        return torch.linspace(1, 2, torch.Size(shape).numel()).view(shape).to(self.device)

    def out(self, *shape, dtype=torch.float32):
        tensor = self.data(*shape).to(dtype)
        self.written.append((tensor, tensor.clone()))
        return tensor


class Case(NamedTuple):
    rule: str
    op: str
    argument: str
    position: tuple
    good: Any
    bad: Any
    make: Callable  # (tensors, value) -> (function, *arguments), so that making tensors stays out of measurements
    value: Any = None  # as reported, where it is not `bad` itself
    silent_on_cpu: bool = False  # plain torch returns something or goes out of bounds, so that is never run
    form: str = ""  # tells two rows of one op apart
    since: tuple = (0, 0)  # the first torch that has the op


def _segments(**options):
    return lambda data, runs, name: torch.segment_reduce(data, "sum", **{name: runs}, **options)


def _ctc(t, labels):
    return lambda x, y: F.ctc_loss(x, y, (5, 5), (2, 2)), t.data(5, 2, 4), labels


def _assign(x, index, values):
    x[index] = values
    return x


def _bag_with_max_norm(ids, weight, offsets):
    return F.embedding_bag(ids, weight, offsets, max_norm=0.5)


def _csr(rows, columns, values):
    return torch.sparse_csr_tensor(rows, columns, values, (2, 3)).values()


def _int32(t, *values):
    return t(*values, dtype=torch.int32)


def _checked(values):
    torchguard.check_indices(values, 4, ignore=-1, name="slots")
    return values + 1


def _in_chunks(reduction):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    return lambda *tensors: F.linear_cross_entropy(*tensors, reduction=reduction, options=options)


def _asserted(condition):
    torch._assert_async(condition, "it is positive")
    return condition


# fmt: off
EVERY_TORCH = [
    Case("check_indices", "check_indices", "slots", (1, 0), -1, 4, silent_on_cpu=True,
         make=lambda t, v: (_checked, t([0, 3], [v, 1]))),
    Case("check_indices", "check_indices", "slots", (1,), 3, -2, silent_on_cpu=True, form="int32",
         make=lambda t, v: (_checked, _int32(t, -1, v))),
    Case("cross_entropy", "cross_entropy", "target", (1,), 3, 4,
         lambda t, v: (F.cross_entropy, t.data(3, 4), t(0, v, 1))),
    Case("cross_entropy", "nll_loss", "target", (1,), -100, -1, lambda t, v: (F.nll_loss, t.data(3, 4), t(0, v, 1))),
    Case("cross_entropy", "cross_entropy", "target", (1, 0), 3, 9, form="3-D",
         make=lambda t, v: (torch.nn.CrossEntropyLoss(), t.data(2, 4, 3), t([0, 1, 2], [v, 1, 2]))),
    Case("cross_entropy", "nll_loss", "target", (0, 1, 0), 3, 255, form="4-D",
         make=lambda t, v: (torch.nn.NLLLoss(t.data(4), reduction="none"), t.data(1, 4, 2, 2), t([[0, 1], [v, 2]]))),
    Case("cross_entropy", "cross_entropy", "target", (0, 1, 0, 1), 3, 4, form="5-D",
         make=lambda t, v: (F.cross_entropy, t.data(1, 4, 2, 1, 2), t([[[0, 1]], [[2, v]]]))),
    Case("cross_entropy", "cross_entropy", "target", (1,), 255, -100, form="ignore_index",
         make=lambda t, v: (torch.nn.CrossEntropyLoss(ignore_index=255), t.data(2, 4), t(0, v))),
    Case("embedding", "embedding", "input", (1, 0), 4, 5, lambda t, v: (F.embedding, t([0, 1], [v, 2]), t.data(5, 2))),
    Case("embedding", "embedding", "input", (1,), 4, -1, form="padding_idx",
         make=lambda t, v: (F.embedding, t(0, v), t.data(5, 2), -1)),
    Case("embedding", "embedding", "input", (1,), 4, -1, form="max_norm",
         make=lambda t, v: (F.embedding, t(0, v), t.out(5, 2), None, 0.5)),
]

FROM_2_4 = [
    Case("cross_entropy", "cross_entropy", "target", (), 3, 4, form="1-D",
         make=lambda t, v: (F.cross_entropy, t.data(4), t(v)[0])),
    Case("cross_entropy", "cross_entropy", "target", (1,), 3, 156, form="uint8",  # 156 is -100 in a byte
         make=lambda t, v: (F.cross_entropy, t.data(2, 4), t(0, v, dtype=torch.uint8))),
    Case("cross_entropy", "cross_entropy", "target", (1,), -100, 4, form="smoothing",
         make=lambda t, v: (torch.nn.CrossEntropyLoss(t.data(4), label_smoothing=0.1), t.data(2, 4), t(0, v))),
    Case("binary_cross_entropy", "binary_cross_entropy", "input", (1,), 1.0, 1.5,
         lambda t, v: (F.binary_cross_entropy, t(0.5, v), t(0.0, 1.0))),
    Case("binary_cross_entropy", "binary_cross_entropy", "target", (0,), 0.0, NAN, form="target",
         make=lambda t, v: (torch.nn.BCELoss(), t(0.5, 0.5), t(v, 1.0))),
    Case("multi_margin_loss", "multi_margin_loss", "target", (1,), 3, -100,
         lambda t, v: (F.multi_margin_loss, t.data(2, 4), t(0, v))),
    Case("multilabel_margin_loss", "multilabel_margin_loss", "target", (1, 1), -1, 3,
         lambda t, v: (F.multilabel_margin_loss, t.data(2, 3), t([0, -1, 0], [1, v, -1]))),
    Case("ctc_loss", "ctc_loss", "targets", (1, 1), 3, 4, silent_on_cpu=True,
         make=lambda t, v: _ctc(t, t([1, 2, -100], [1, v, 99]))),
    Case("ctc_loss", "ctc_loss", "targets", (3,), 3, 4, silent_on_cpu=True, form="concatenated",
         make=lambda t, v: _ctc(t, t(1, 2, 1, v))),
    Case("embedding_bag", "embedding_bag", "input", (1, 0), 4, 5,
         lambda t, v: (F.embedding_bag, t([0, 1], [v, 2]), t.data(5, 2))),
    Case("embedding_bag", "embedding_bag", "offsets", (2,), 3, 9, form="offsets",
         make=lambda t, v: (F.embedding_bag, t(0, 1, 2), t.data(5, 2).requires_grad_(), t(0, 2, v))),
    Case("embedding_bag", "embedding_bag", "offsets", (2,), 2, 1, silent_on_cpu=True, form="order",
         make=lambda t, v: (F.embedding_bag, t(0, 1, 2), t.data(5, 2), t(0, 2, v))),
    Case("index", "x[...]", "index", (1,), -4, -5, lambda t, v: (lambda x, i: x[:, i], t.data(3, 4), t(0, v))),
    Case("index", "x[...]", "index", (1,), 3, 4, form="two",
         make=lambda t, v: (lambda x, i, j: x[i, j], t.data(3, 4), t(0, 2, dtype=torch.int32), t(0, v))),
    Case("index_put", "x[...] = v", "index", (1,), -3, 3,
         lambda t, v: (_assign, t.out(3, 2), t(0, v), t.data(2, 2) + 5)),
    Case("index_put", "index_put", "index", (1,), 2, 3,
         lambda t, v: (lambda x, i, y: x.index_put((i,), y, accumulate=True), t.data(3), t(0, v), t.data(2))),
    Case("index_select", "index_select", "index", (1,), 2, -1,
         lambda t, v: (torch.index_select, t.data(3, 2), 0, t(0, v))),
    Case("index_select", "index_select", "index", (1,), 1, 2**32 + 1, form="out",
         make=lambda t, v: (lambda x, i, out: torch.index_select(x, 1, i, out=out),
                            t.data(3, 2) + 5, t(0, v), t.out(3, 2))),
    Case("index_add", "index_add", "index", (1,), 2, -1,
         lambda t, v: (torch.index_add, t.data(3), 0, t(0, v), t.data(2))),
    Case("index_add", "index_add_", "index", (1,), 2, 3,
         lambda t, v: (t.out(3, 2).index_add_, 0, t(0, v), t.data(2, 2))),
    Case("index_reduce", "index_reduce_", "index", (1,), 2, 3,
         lambda t, v: (t.out(3, 2).index_reduce_, 0, t(0, v), t.data(2, 2) + 5, "amax")),
    Case("index_copy", "index_copy_", "index", (1,), 2, -1,
         lambda t, v: (t.out(3, 2).index_copy_, 0, t(0, v), t.data(2, 2) + 5)),
    Case("index_fill", "index_fill_", "index", (1,), -3, -4, lambda t, v: (t.out(3, 2).index_fill_, 0, t(0, v), 9.0)),
    Case("take", "take", "index", (1,), -6, 6, lambda t, v: (torch.take, t.data(3, 2), t(0, v))),
    Case("put", "put_", "index", (1,), 5, -7, lambda t, v: (t.out(3, 2).put_, t(0, v), t.data(2) + 5)),
    Case("gather", "gather", "index", (1, 0), 1, -1, lambda t, v: (torch.gather, t.data(3, 2), -1, t([0], [v]))),
    Case("gather", "take_along_dim", "index", (1,), 5, 6,
         lambda t, v: (lambda x, i: torch.take_along_dim(x, i), t.data(3, 2), t(0, v))),
    Case("scatter", "scatter", "index", (1,), 2, 3, lambda t, v: (torch.scatter, t.data(3), 0, t(0, v), t.data(2))),
    Case("scatter", "scatter_", "index", (1,), 2, -1, lambda t, v: (t.out(3).scatter_, 0, t(0, v), 9.0)),
    Case("scatter", "scatter_add_", "index", (1, 0), 2, 3,
         lambda t, v: (t.out(3, 4).scatter_add_, 0, t([0], [v]).expand(2, 4), t.data(2, 4))),
    Case("scatter", "scatter_reduce_", "index", (1,), 2, 3,
         lambda t, v: (t.out(3).scatter_reduce_, 0, t(0, v), t.data(2) + 5, "amax")),
    Case("one_hot", "one_hot", "input", (1, 0), 2, 3, lambda t, v: (F.one_hot, t([0], [v]), 3)),
    Case("one_hot", "one_hot", "input", (1,), 7, -1, lambda t, v: (F.one_hot, t(0, v)), form="inferred"),
    Case("masked_scatter", "masked_scatter_", "mask", (), False, True, value=6,
         make=lambda t, v: (t.out(3, 2).masked_scatter_, t(True, v), t.data(4) + 5)),
    Case("max_unpool", "max_unpool1d", "indices", (0, 0, 1), 3, 4,
         lambda t, v: (F.max_unpool1d, t.data(1, 1, 2), t([[0, v]]), 2)),
    Case("max_unpool", "max_unpool3d", "indices", (0, 0, 0, 0, 0), 7, -1,
         lambda t, v: (F.max_unpool3d, t.data(1, 1, 1, 1, 1), t([[[[v]]]]), 2)),
    Case("repeat_interleave", "repeat_interleave", "repeats", (), 2, 1, value=2,
         make=lambda t, v: (lambda x, n: x.repeat_interleave(n, output_size=3), t.data(2), t(1, v))),
    Case("repeat_interleave", "repeat_interleave", "repeats", (0,), 0, -1, form="negative",
         silent_on_cpu=RELEASE < (2, 14),  # some releases write out of bounds
         make=lambda t, v: (lambda n: torch.repeat_interleave(n, output_size=3), t(v, 3 - v))),
    Case("segment_reduce", "segment_reduce", "lengths", (0,), 0, -1,
         lambda t, v: (_segments(), t.data(4), t(v, 4 - v), "lengths")),
    Case("segment_reduce", "segment_reduce", "lengths", (), 3, 4, value=5, silent_on_cpu=True, form="unsafe",
         make=lambda t, v: (_segments(unsafe=True), t.data(8)[:4], t(1, v), "lengths")),
    Case("segment_reduce", "segment_reduce", "offsets", (2,), 4, 5, silent_on_cpu=True, form="offsets",
         make=lambda t, v: (_segments(), t.data(8)[:4], t(0, 2, v), "offsets")),
    Case("multinomial", "multinomial", "input", (1,), 0.0, NAN, lambda t, v: (torch.multinomial, t(1.0, v), 1)),
    Case("multinomial", "multinomial", "input", (0, 1), 6e4, INF, form="half",
         make=lambda t, v: (torch.multinomial, t([1.0, v], dtype=torch.half), 3, True)),
    Case("multinomial", "multinomial", "input", (1,), 1.0, 0.0, form="empty row",
         make=lambda t, v: (torch.multinomial, t([1.0, 0.0], [0.0, v]), 1)),
    Case("bernoulli", "bernoulli", "input", (1,), 1.0, 1.25, lambda t, v: (torch.bernoulli, t(0.5, v))),
    Case("bernoulli", "bernoulli_", "p", (1,), 0.0, NAN, lambda t, v: (t.out(2).bernoulli_, t(0.0, v))),
    Case("poisson", "poisson", "input", (1,), 0.0, -0.5, lambda t, v: (torch.poisson, t(3.0, v))),
    Case("normal", "normal", "std", (1,), 0.0, NAN, lambda t, v: (torch.normal, t.data(2), t(1.0, v))),
    Case("normal", "normal", "std", (1,), 2.0, -2.0, lambda t, v: (torch.normal, 0.0, t(1.0, v)), form="scalar mean"),
    Case("max_unpool", "max_unpool2d", "indices", (0, 0, 0, 0), 3, 5, form="into the next plane",
         make=lambda t, v: (F.max_unpool2d, t.data(1, 2, 1, 1), t([[[v]], [[0]]]), 2)),
    Case("embedding", "embedding_bag", "offsets", (2,), 3, 9, form="max_norm",
         make=lambda t, v: (_bag_with_max_norm, t(0, 1, 2), t.out(5, 2), t(0, 2, v))),
    Case("embedding_bag", "embedding_bag", "offsets", (), 1, 0, silent_on_cpu=True, form="no offsets",
         make=lambda t, v: (F.embedding_bag, t(0, 1), t.data(5, 2), t(0)[:v])),
    Case("sparse", "sparse_coo_tensor", "indices", (1, 0), 2, 3, silent_on_cpu=True,
         make=lambda t, v: (lambda *a: torch.sparse_coo_tensor(*a)._values(), t([0, 3], [v, 1]), t.data(2), (4, 3))),
    Case("sparse", "sparse_csr_tensor", "col_indices", (1,), 2, 3, silent_on_cpu=True,
         make=lambda t, v: (_csr, t(0, 1, 2), t(0, v), t.data(2))),
    Case("sparse", "sparse_csr_tensor", "crow_indices", (1,), 2, 9, silent_on_cpu=True, form="offsets",
         make=lambda t, v: (_csr, t(0, v, 2), t(0, 1), t.data(2))),
    Case("pivots", "lu_unpack", "pivots", (1,), 2, 3,
         lambda t, v: (lambda *a: torch.lu_unpack(*a)[0], t.data(2, 2), _int32(t, 1, v))),
    Case("pivots", "lu_solve", "pivots", (1,), 2, 0,
         lambda t, v: (torch.linalg.lu_solve, t.data(2, 2), _int32(t, 1, v), t.data(2, 1))),
    Case("pivots", "ldl_solve", "pivots", (1,), 2, 7, silent_on_cpu=RELEASE < (2, 14),
         make=lambda t, v: (torch.linalg.ldl_solve, t.data(2, 2), _int32(t, 1, v), t.data(2, 1))),
    Case("grouped_mm", "grouped_mm", "offs", (1,), 16, 17, silent_on_cpu=True, since=(2, 9),
         make=lambda t, v: (torch._grouped_mm, t.data(16, 8).bfloat16(), t.data(2, 8, 8).bfloat16().mT,
                            _int32(t, 4, v))),
    Case("grouped_mm", "grouped_mm", "offs", (1,), 8, 3, silent_on_cpu=True, since=(2, 9), form="order",
         make=lambda t, v: (torch._grouped_mm, t.data(16, 8).bfloat16(), t.data(3, 8, 8).bfloat16().mT,
                            _int32(t, 4, v, 16))),
    Case("cross_entropy", "linear_cross_entropy", "target", (3,), -100, 4, since=(2, 14),
         make=lambda t, v: (_in_chunks("mean"), t.data(5, 2), t.data(4, 2), t(0, 1, 2, v, 3))),
    Case("cross_entropy", "linear_cross_entropy", "target", (3,), 3, -1, since=(2, 14), form="unreduced",
         make=lambda t, v: (_in_chunks("none"), t.data(5, 2), t.data(4, 2), t(0, 1, 2, v, 3))),
    Case("assert_async", "assert_async", "input", (), True, False, value=0, make=lambda t, v: (_asserted, t(v)[0])),
]
# fmt: on

CASES = EVERY_TORCH + [case for case in FROM_2_4 if max(case.since, (2, 4)) <= RELEASE]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op} {case.form}".strip())


def prepare(case, value, device):
    """The case's call, ready to run, and its tensor factory."""
    tensors = Tensors(device)
    function, *arguments = case.make(tensors, value)
    return lambda: function(*arguments), tensors
