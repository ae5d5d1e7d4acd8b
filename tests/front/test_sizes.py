"""The fast paths of the rules for valid calls. Each threshold is lowered in turn to just what a call measures."""

import random

import pytest
import torch
import torch.nn.functional as F

import torchguard
from torchguard import rules
from torchguard.reroute import handlers
from torchguard.reroute import rule as fallback_rule
from torchguard.reroute.table import KNOWN_BUGS

from ..support import python_entries
from .sides import guarded, needs_front

pytestmark = [needs_front, pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]

aten = torch.ops.aten


def tensor(draw, rank, least=1):
    shape = [draw(range(least, 7)) for _ in range(rank)]
    x = torch.empty([2 * size for size in shape], device="cuda", dtype=draw([torch.float32, torch.float64]))
    corner = x[tuple(slice(size) for size in shape)]
    return draw([corner, corner.contiguous(), corner[:1].expand(shape)])


def numbers(draw, count, least=1, most=9):
    return [draw(range(least, most + 1)) for _ in range(count)]


def attention(draw):
    batch, heads, queries, keys = draw([1, 2]), draw([1, 3]), draw([1, 5, 33]), draw([1, 6, 9, 64])
    width = draw([1, 8, 40])
    query, key = (torch.empty(batch, heads, length, width, device="cuda") for length in (queries, keys))
    key = draw([key, key[:, :1].expand_as(key)])
    mask = torch.empty(queries, draw([keys, 80]), device="cuda", requires_grad=draw([False, True]))[:, :keys]
    return query, key, key, draw([None, mask]), draw([0.0, 0.1])


def norm(draw):
    x = tensor(draw, 3)
    return x, list(x.shape[-draw([1, 2]) :])


def padding(dims):
    return lambda draw: (tensor(draw, dims + draw([1, 2]), least=3), numbers(draw, 2 * dims, 0, 2))


def along(draw):
    return tensor(draw, 3), draw([0, 1, -1])


def fractional(draw):
    x = tensor(draw, 4, least=3)
    return x, [2, 2], [1, 1], torch.empty(*x.shape[:2], 2, device="cuda", dtype=x.dtype)


def sampling(draw):
    x = tensor(draw, 4)
    return x, x.new_empty(len(x), 2, 2, 2), 0, 0, False


def bag(draw):
    return tensor(draw, 2), torch.zeros(2, dtype=torch.long).cuda(), torch.zeros(1, dtype=torch.long).cuda()


def labels(draw):
    x = tensor(draw, 4)
    return x, torch.zeros(x[:, 0].shape, dtype=torch.long).cuda()


def float16_labels(draw):
    x, target = labels(draw)
    return x.to(draw([torch.float16, torch.float32])), target


def norm_gradient(draw):
    x, statistics = torch.empty(draw([1, 2]), 3, 2, 2, device="cuda"), [torch.empty(3, device="cuda")] * 5
    gradient = x.as_strided(x.shape, [12 if len(x) > 1 else 1, 1, 6, 3])
    return gradient, x, *statistics, True, 1e-5, [True] * 3


ARGUMENTS = {
    "half_precision_loss": float16_labels,
    "soft_half_precision_loss": lambda draw: (*float16_labels(draw), None, 1, -100, 0.1),
    "batch_norm": norm_gradient,
    "attention": attention,
    "layer_norm": norm,
    "rms_norm": norm,
    "softmax": lambda draw: (*along(draw), False),
    **dict.fromkeys(["cumsum", "other_scans", "cummax"], along),
    "arange": lambda draw: (draw([-9, 0, 2.5]), draw([3, 40]), draw([1, 3, 0.25])),
    **{f"reflection_pad{dims}d": padding(dims) for dims in (1, 2, 3)},
    **{f"replication_pad{dims}d": padding(dims) for dims in (2, 3)},
    **dict.fromkeys(["bilinear", "antialiased"], lambda draw: (tensor(draw, 4), numbers(draw, 2), False)),
    "nearest1d": lambda draw: (tensor(draw, 3), numbers(draw, 1)),
    "grid_sample": sampling,
    "avg_pool2d": lambda draw: (tensor(draw, 4, least=4), [4, 4], [], numbers(draw, 2, 0, 2)),
    "avg_pool3d": lambda draw: (tensor(draw, 5, least=2), [2, 2, 2]),
    **dict.fromkeys(
        ["adaptive_avg_pool", "adaptive_max_pool"], lambda draw: (tensor(draw, draw([3, 4])), numbers(draw, 2))
    ),
    "fractional_max_pool": fractional,
    "large_embedding_bag": bag,
    "large_cross_entropy": labels,
}


def measures_of(rule):
    rows = (row for row in KNOWN_BUGS if row.rule == rule.name and (not row.forms or rule.sizes.form in row.forms))
    return sorted({row.measure for row in rows} & set(rule.sizes.upper_bounds))


MEASURES = [
    pytest.param(rule, measure, id=f"{rule.sizes.__name__}-{measure}")
    for rule in rules.RULES
    if not rule.checks_values and rule.ops
    for measure in measures_of(rule)
]


@pytest.mark.parametrize("rule, measure", MEASURES)
def test_whatever_the_front_passes_the_rule_passes_too(rule, measure, monkeypatch):
    packet, _, overload = rule.ops[0].partition(".")
    op, draw, asked = getattr(getattr(aten, packet), overload or "default"), random.Random(0).choice, []
    monkeypatch.setattr(handlers.FallbackHandler, "_is_ordinary", lambda self, *_: asked.append(self._rule) or True)
    monkeypatch.setattr(rules, "RULES", [rule])
    monkeypatch.setattr(fallback_rule.FallbackRule, "concerns", lambda self, on_cpu: not on_cpu)
    monkeypatch.setattr("torchguard.rules.attention._major_capability", lambda _: 9 if "tile" in measure else 10)

    def reaches_python(arguments, options, bug):
        monkeypatch.setattr(fallback_rule.FallbackRule, "thresholds", {measure: bug})
        asked.clear()
        with guarded(True):
            op(*arguments, **options)
        return rule in asked

    measured = 0
    for _ in range(25):
        arguments = ARGUMENTS[rule.sizes.__name__](draw)
        options = {"out": torch.empty(0, device="cuda")} if rule.name == "arange" else {}
        if value := getattr(rule.sizes(*arguments, **options), measure):
            assert reaches_python(arguments, options, value)
            measured += 1
    assert measured and not reaches_python(arguments, options, 2**40)


CALLS = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "layer_norm": lambda x: F.layer_norm(x, (8,)),
    "softmax": lambda x: x.log_softmax(-1),
    "pooling": lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(x, 2), 3),
    "padding": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "interpolate": lambda x: F.interpolate(x, (9, 9), mode="bilinear"),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, getattr(torch, "inference_mode", None)])
@pytest.mark.parametrize("name", CALLS)
def test_an_ordinary_call_stays_out_of_python_and_is_counted_as_there(name, mode):
    x, counts = torch.empty(2, 2, 8, 8, device="cuda", requires_grad=True), []
    for front in (False, True):
        with guarded(front) as report, mode():
            entries = python_entries(lambda: counts.append(CALLS[name](x).requires_grad))
        counts.append(report.checks)
    assert entries == 0 and counts[:2] == counts[2:]
    assert "compiled front" in str(torchguard.enable())


@pytest.mark.parametrize("samples, stays_out", [(2, True), (1, False)])
def test_on_the_cpu_too(samples, stays_out):
    x, labels = torch.randn(samples, 3, 2, 2, requires_grad=True), torch.zeros(samples, 2, 2, dtype=torch.long)
    with guarded(True):
        entries = python_entries(lambda: F.cross_entropy(F.batch_norm(x, None, None, training=True), labels).backward())
    assert (entries == 0) == stays_out
