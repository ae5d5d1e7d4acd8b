"""The rows that act at ordinary sizes, or by strides: each acts on the call that it describes, and on no neighbour."""

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard.reroute import rule, table
from torchguard.rules import attention
from torchguard.runtime import internals

from ..support import ON_STAND_IN, RELEASE, assert_close, empty, fallback_warnings, refusal, since

pytestmark = [pytest.mark.cuda, since(2, 4), pytest.mark.filterwarnings("ignore")]
needs_much_memory = pytest.mark.skipif(not ON_STAND_IN, reason="it needs much memory")


@pytest.fixture
def is_rerouted(monkeypatch):
    """Whether one row, whole and on any release, acts on a call."""

    def run(words, call):
        (row,) = (row for row in table.KNOWN_BUGS if words in f"{row.call}: {row.condition}")
        monkeypatch.setattr(rule, "rows_for_this_torch", lambda: [row])
        with torchguard.guard() as report:
            call()
        assert not report.unchecked
        return bool(report.fallbacks)

    return run


def attend(*args, backend="EFFICIENT_ATTENTION", **options):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(getattr(SDPBackend, backend)):
        return F.scaled_dot_product_attention(*args, **options)


def with_shared_keys(queries=65, keys=None, width=64, mask="rows", trained=False, shared="key value", **options):
    keys = keys or queries
    query = empty(2, 4, queries, width, requires_grad=trained)
    key, value = (empty(2, 1 if name in shared else 4, keys, width).expand(2, 4, -1, -1) for name in ("key", "value"))
    masks = {
        None: None,
        "rows": empty(queries, keys, dtype=torch.bool),
        "heads": empty(4, 1, keys),
        "padding": empty(2, 1, 1, keys, dtype=torch.bool),
        "expanded padding": empty(2, 1, 1, keys).expand(2, 4, queries, keys),
    }
    return attend(query, key, value, masks[mask], **options)


SHARED_KEYS = [
    ({}, True),
    ({"mask": "heads"}, True),
    ({"queries": 33, "width": 512}, True),
    ({"mask": None, "is_causal": True, "keys": 80}, True),
    ({"mask": None, "is_causal": True, "queries": 1, "keys": 80}, True),
    ({"mask": "expanded padding", "keys": 81}, True),  # torch pads it, and so stores every row
    ({"mask": "expanded padding", "keys": 80}, False),
    ({"mask": "padding"}, False),
    ({"mask": None}, False),
    ({"mask": None, "is_causal": True}, False),
    ({"queries": 66}, False),
    ({"queries": 33}, False),  # a block has 64 rows at this width
    ({"queries": 1, "keys": 80}, False),  # each step of decoding
    ({"trained": True}, False),
    ({"shared": "key"}, False),
    ({"shared": "value"}, False),
    ({"backend": "MATH"}, False),
]


@pytest.mark.parametrize("options, expected", SHARED_KEYS, ids=str)
def test_attention_with_keys_that_all_heads_share(options, expected, is_rerouted):
    assert not is_rerouted("expanded over the heads", lambda: with_shared_keys(**{**options, "shared": ""}))
    assert is_rerouted("expanded over the heads", lambda: with_shared_keys(**options)) == expected


def test_long_keys_are_copied_for_a_few_heads_at_a_time(is_rerouted, stand_in):
    query, key = empty(2, 32, 65, 64), empty(2, 1, 2**18, 64).expand(2, 32, -1, -1)
    mask = empty(65, 2**18)
    with stand_in.measure() as used:
        assert is_rerouted("expanded over the heads", lambda: attend(query, key, key, mask))
    assert used.peak_bytes < key.numel() * key.element_size() / 8


def test_causal_attention_with_dropout_is_split_down_to_one_long_head(is_rerouted):
    x = empty(1, 4, 50000, 8, requires_grad=True)
    assert is_rerouted("dropout, and batch", lambda: attend(x, x, x, dropout_p=0.1, is_causal=True))


def test_the_kernel_that_compiled_code_calls_gets_the_copy_too(is_rerouted):
    import torch._dynamo.backends.debugging

    def call(keeps_log_sum_exp):
        query, key = empty(2, 4, 65, 64), empty(2, 1, 80, 64).expand(2, 4, 80, 64)
        bias = empty(65, 80).expand(2, 4, 65, 80)
        torch.ops.aten._scaled_dot_product_efficient_attention(query, key, key, bias, keeps_log_sum_exp)

    assert is_rerouted("expanded over the heads", lambda: call(False))
    assert not is_rerouted("expanded over the heads", lambda: call(True))


@needs_much_memory
@pytest.mark.parametrize("dtype, expected", [(torch.float16, True), (torch.bool, False)])  # torch converts the second
def test_a_slice_of_a_wide_mask(dtype, expected, is_rerouted):
    query, key = empty(1, 1, 40000, 8, dtype=torch.float16), empty(1, 1, 64, 8, dtype=torch.float16)
    mask = empty(40000, 2**17, dtype=dtype)[:, :64]
    assert not is_rerouted("or a slice of one", lambda: attend(query, key, key, mask.contiguous()))
    assert is_rerouted("or a slice of one", lambda: attend(query, key, key, mask)) == expected


@pytest.mark.parametrize(
    "batch, heads, length, dropout_p, expected",
    [
        (1, 1, 65536, 0.1, False),
        (1, 1, 65544, 0.1, True),
        (1, 128, 4096, 0.1, False),
        (1, 129, 4096, 0.1, True),
        (16, 16, 4096, 0.1, False),
        (17, 16, 4096, 0.1, True),
        (17, 16, 4096, 0.0, False),
    ],
)
def test_attention_with_dropout(batch, heads, length, dropout_p, expected, is_rerouted):
    x = empty(batch, heads, length, 8, requires_grad=True)
    assert is_rerouted("dropout, and batch", lambda: attend(x, x, x, dropout_p=dropout_p)) == expected


@pytest.mark.parametrize(
    "shape, dim, dtype, expected",
    [
        ((2, 513), 1, torch.float64, True),
        ((2, 781, 1), 1, torch.float64, True),
        ((2, 1021), -1, torch.float64, True),
        ((2, 781), 1, torch.float32, False),
        ((1, 781), 1, torch.float64, False),
        ((781, 2), 0, torch.float64, False),
        *(((2, width), 1, torch.float64, False) for width in (511, 543, 782, 1025)),
        ((), 0, torch.float64, False),
    ],
)
def test_float64_softmax(shape, dim, dtype, expected, is_rerouted):
    assert is_rerouted("most odd widths", lambda: empty(shape, dtype=dtype).softmax(dim)) == expected


def test_padding_leaves_the_gradient_contiguous(is_rerouted):
    x, strides = empty(4, 513, dtype=torch.float64, requires_grad=True), []

    def call():
        strides.append(torch.autograd.grad(x.softmax(1), x, torch.empty_like(x))[0].stride())

    assert is_rerouted("most odd widths", call) and strides == [(513, 1)]


def test_padding_keeps_what_softmax_does_with_infinities(is_rerouted, gpu_values):
    x = torch.randn(3, 513, dtype=torch.float64)
    x[0, :9] = x[1] = -float("inf")
    assert is_rerouted("most odd widths", lambda: assert_close(x.cuda().log_softmax(1), x.log_softmax(1), 1e-12))


@needs_much_memory
@pytest.mark.parametrize(
    "shape, dim, expected",
    [((1027, 16, 2**18), 1, True), ((1027, 16, 2**18), 0, False), ((2, 3, 2**30), 1, False)],
)
def test_a_scan_is_split_only_where_an_offset_overflows(shape, dim, expected, is_rerouted):
    x = empty(shape, dtype=torch.float16)
    assert is_rerouted("logcumsumexp: more than 2^32 elements, along", lambda: x.cumprod(dim)) == expected


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({}, True),
        ({"version": 91500}, False),
        ({"dtype": torch.float32}, False),
        ({"window": 1}, False),
        ({"memory_format": torch.channels_last_3d}, False),
    ],
)
def test_conv3d(changes, expected, monkeypatch):
    from torchguard.rules.convolution import conv3d

    def measured(version=91002, dtype=torch.bfloat16, window=3, memory_format=torch.contiguous_format):
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
        monkeypatch.setattr(type(torch.backends.cudnn), "enabled", True)  # the stand-in has none
        x = torch.empty(1, 16, 124, 1282, 722, device="meta", dtype=dtype, memory_format=memory_format)
        sizes = conv3d.sizes(x)
        sizes.args = x, x.new_empty(16, 16, 1, window, window)
        return sizes

    assert table.CONVOLUTION[0].is_exceeded(measured(**changes)) == expected


@pytest.mark.parametrize("batch", [2, 3])
def test_lu_solve_has_its_pivots_checked_whether_or_not_it_is_split(batch, shrink, gpu_values):
    shrink("solve", "65,536", 3)
    matrices, right = torch.randn(batch, 2, 2, dtype=torch.float64), torch.randn(batch, 2, 1, dtype=torch.float64)
    arguments = [tensor.cuda() for tensor in (*torch.linalg.lu_factor(matrices), right)]
    with fallback_warnings(), torchguard.guard(skip="pivots") as report:
        out = torch.linalg.lu_solve(*arguments, out=empty(0, dtype=torch.float64))
    assert_close(out, torch.linalg.solve(matrices, right))
    assert bool(report.fallbacks) == (batch == 3)
    arguments[1][-1, 1] = 9
    assert refusal(torch.linalg.lu_solve, *arguments).position == (batch - 1, 1)


@pytest.fixture
def on_cudnn(monkeypatch):
    """The stand-in has no cuDNN, so this only says that torch would choose it, on such a card."""

    def pretend(capability, version):
        monkeypatch.setattr(internals.dispatch, "choose_attention_backend", lambda *args, **options: 3)
        monkeypatch.setattr(attention, "_major_capability", lambda _: capability)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)

    return pretend


CUDNN = [  # the row, the card, cuDNN, the numbers of queries and keys, and other options
    ("64 modulo 128", 9, 92400, 192, 192, {}, True),
    ("64 modulo 128", 9, 92400, 7, 704, {}, True),
    ("64 modulo 128", 9, 92400, 192, 256, {}, False),
    ("64 modulo 128", 9, 92400, 192, 192, {"is_causal": True}, False),
    ("64 modulo 128", 9, 92400, 192, 192, {"is_trained": False}, False),
    ("64 modulo 128", 9, 92600, 192, 192, {}, False),
    ("64 modulo 128", 8, 92400, 192, 192, {}, False),
    ("and one query", 10, 91900, 1, 50, {}, True),
    ("and one query", 11, 92500, 1, 50, {"is_trained": False}, True),
    ("and one query", 10, 91900, 2, 50, {}, False),
    ("and one query", 10, 92401, 1, 50, {}, False),
    ("and one query", 10, 92501, 1, 50, {}, False),
    ("and one query", 12, 91900, 1, 50, {}, False),
]


@since(2, 11)
@pytest.mark.skipif(not ON_STAND_IN, reason="on a card, `doctor --verify` does this")
@pytest.mark.parametrize("words, card, version, queries, keys, options, expected", CUDNN)
def test_cudnns_attention(words, card, version, queries, keys, options, expected, is_rerouted, on_cudnn):
    def call(is_trained=True, **options):
        query, key = empty(2, 4, queries, 64, requires_grad=is_trained), empty(2, 4, keys, 64)
        results.append(F.scaled_dot_product_attention(query, key, key, **options))

    results, was_enabled = [], torch.backends.cuda.cudnn_sdp_enabled()
    on_cudnn(card, version)
    assert is_rerouted(words, lambda: call(**options)) == expected
    assert torch.backends.cuda.cudnn_sdp_enabled() == was_enabled and (results[0].is_contiguous() or not expected)


@pytest.mark.skipif(not ON_STAND_IN, reason="on a card, `doctor --verify` does this")
def test_a_mask_that_alone_needs_a_gradient(is_rerouted):
    def call(trains_query=False, trains_mask=True):
        x, mask = empty(1, 1, 64, 16), empty(1, 1, 64, 64, requires_grad=trains_mask)
        node = attend(empty(1, 1, 64, 16, requires_grad=trains_query), x, x, mask).grad_fn
        kept.append(node and node._saved_log_sumexp.numel())

    kept, words = [], "only the mask"
    call()
    assert is_rerouted(words, call) and kept == [64 if RELEASE >= (2, 14) else 0, 64]
    assert not is_rerouted(words, lambda: call(True)) and not is_rerouted(words, lambda: call(False, False))
