"""Both sides of each boundary, at full size, on this torch. A wrong release range in the table fails here."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchguard

from ..support import REFUSED_LAUNCH, RELEASE, before, empty, fallback_warnings, raises_plainly, settle, since

pytestmark = [pytest.mark.cuda, pytest.mark.large, pytest.mark.filterwarnings("ignore::torchguard.FallbackWarning")]
MIB, GIB = 2**20, 2**30


@pytest.fixture(autouse=True)
def large_card():
    if torch.cuda.get_device_properties(0).total_memory < 70 * GIB:
        pytest.skip("these sizes need a card with 80 GiB")


def leaf(*shape, **options):
    return empty(*shape, requires_grad=True, **options)


def run(call):
    result = call()
    if result.requires_grad:
        result.backward(torch.empty_like(result))
    settle()


def fails_plainly(call):
    try:
        run(call)
    except RuntimeError as error:
        assert any(
            words in str(error) for words in ("invalid argument", "invalid configuration", "cannot produce valid")
        )
        return True
    return False


def attention(batch, heads, dtype, **options):
    query = leaf(batch, heads, 8, 8, dtype=dtype)
    return F.scaled_dot_product_attention(query, query, query, **options)


def pool(dims, *leading):
    function = F.fractional_max_pool2d if dims == 2 else F.fractional_max_pool3d
    return function(leaf(*leading, *[4] * dims), 2, output_size=[2] * dims)


fused = since(2, 1)
N = 65535
# the last size that works everywhere, and the call
BOUNDARIES = {
    "cdist backward": (511, lambda n: torch.cdist(leaf(4, n, 32), leaf(4, n, 32), p=1)),
    "cdist backward by batch": (16 * N, lambda n: torch.cdist(leaf(n, 1, 2), leaf(n, 1, 2), p=1)),
    "cdist backward by rows of x1": (16 * N, lambda n: torch.cdist(leaf(n, 2), leaf(1, 2), p=1)),
    "cdist backward by rows of x2": (16 * N, lambda n: torch.cdist(leaf(1, 2), leaf(n, 2), p=1)),
    "cdist": (8191, lambda n: torch.cdist(empty(32, n, 3), empty(32, n, 3), p=1)),
    "cdist, p=2": (46340, lambda n: torch.cdist(empty(n, 3), empty(n, 3), 2.0, "donot_use_mm_for_euclid_dist")),
    "pdist": (65536, lambda n: torch.pdist(empty(n, 3))),
    "flash batch": (N, lambda n: attention(n, 1, torch.half, is_causal=True), fused),
    "flash heads": (N, lambda n: attention(1, n, torch.half), fused),
    "masked batch": (N, lambda n: attention(n, 1, torch.half, attn_mask=empty(8, 8, dtype=torch.half)), fused),
    "efficient batch": (N, lambda n: attention(n, 1, torch.float), fused),
    "efficient dropout": (N, lambda n: attention(n, 1, torch.float, dropout_p=0.1), fused),
    "efficient heads": (N, lambda n: attention(1, n, torch.float), fused),
    "3-D flash": (N, lambda n: F.scaled_dot_product_attention(*[leaf(n, 8, 8, dtype=torch.half)] * 3), fused),
    "3-D efficient": (N, lambda n: F.scaled_dot_product_attention(*[leaf(n, 8, 8)] * 3), fused),
    "math attention": (N, lambda n: attention(n, 1, torch.double), fused),
    "reflect batch": (N, lambda n: F.pad(leaf(n, 1, 4), (1, 1), mode="reflect")),
    "reflect channels": (N, lambda n: F.pad(empty(1, n, 4), (1, 1), mode="reflect")),
    "pool2d batch": (N, lambda n: pool(2, n, 1)),
    "pool2d channels": (N, lambda n: pool(2, 1, n)),
    "pool3d batch": (N, lambda n: pool(3, n, 1)),
    "pool3d channels": (N, lambda n: pool(3, 1, n)),
}


@pytest.mark.parametrize(
    "last_safe, call", [pytest.param(*row[:2], id=name, marks=row[2:]) for name, row in BOUNDARIES.items()]
)
def test_the_guard_reroutes_exactly_where_plain_torch_fails(last_safe, call):
    assert not fails_plainly(lambda: call(last_safe))
    fails = fails_plainly(lambda: call(last_safe + 1))

    with torchguard.guard(strict=True) as below:
        run(lambda: call(last_safe))
    assert not below.fallbacks
    with torchguard.guard() as above:
        result = call(last_safe + 1)
    run(lambda: result)  # after the block
    assert sum(above.fallbacks.values()) == fails

    if fails:
        with torchguard.guard(strict=True), pytest.raises(torchguard.UnsafeCallError) as caught:
            call(last_safe + 1)
        settle()
        with pytest.raises(torchguard.UnsafeCallError):
            exec(caught.value.reproducer(), {})
        torchguard.disable()
        assert fails_plainly(lambda: exec(caught.value.reproducer().replace("torchguard.enable", "dict"), {}))


@before(1, 8)
def test_the_cdist_report_from_the_forum():
    a, b = leaf(4, 512, 32), leaf(4, 512, 32)
    with raises_plainly(r"invalid configuration argument \(cdist_backward_kernel_impl"):
        torch.cdist(a, b, p=1).sum().backward()
    torchguard.enable()
    torch.cdist(a, b, p=1).sum().backward()
    assert a.grad.shape == a.shape


@since(2, 4)
@before(2, 10)
def test_stft_reaches_the_padding_rule(stand_in, monkeypatch):
    monkeypatch.setattr(torch._VF, "stft", lambda padded, *_: padded, raising=False)  # the stand-in has no cuFFT
    with raises_plainly(REFUSED_LAUNCH):
        torch.stft(empty(N + 1, 16), 8, return_complex=True)
    with torchguard.guard():
        assert torch.stft(empty(N + 1, 16), 8, return_complex=True).shape == (N + 1, 24)


@before(2, 15)
def test_a_wrapped_grid_leaves_most_of_the_result_unwritten(stand_in):
    x = empty(65537, 200)  # wide enough for the tiles to use the same kernel
    with stand_in.measure() as plain:
        torch.cdist(x, x, p=1)
    with torchguard.guard(), stand_in.measure() as guarded:
        torch.cdist(x, x, p=1)
    assert plain.blocks < 10**6 and guarded.blocks >= 65537**2  # one block computes one distance


@pytest.mark.parametrize(
    "call", [lambda x: torch.cdist(x, x, p=1), lambda x: torch.pdist(x, p=1)], ids=["cdist", "pdist"]
)
def test_a_backward_pass_that_would_ask_for_128_gib(call, stand_in):
    x = leaf(8192, 512)
    with raises_plainly("out of memory"):
        run(lambda: call(x))
    with torchguard.guard(), stand_in.measure() as seen:
        run(lambda: call(x))
    assert seen.peak_bytes <= 2 * GIB
    assert seen.stream_waits == 1  # the test's own
    assert seen.event_waits == seen.refused == 0


@since(1, 8)
def test_memory_is_judged_by_what_is_free_and_strict_mode_does_not_guess(stand_in):
    x = leaf(2048, 512)  # a temporary of 8 GiB
    ballast = empty(74 * GIB, dtype=torch.uint8)
    with torchguard.guard(strict=True), raises_plainly("out of memory"):
        run(lambda: torch.cdist(x, x, p=1))
    with torchguard.guard() as report:
        run(lambda: torch.cdist(x, x, p=1))
        assert report.fallbacks == {"cdist": 1}
        del ballast
        run(lambda: torch.cdist(x, x, p=1))
        assert report.fallbacks == {"cdist": 1}


@before(2, 15)
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [((50000, 8), (50000, 8)), ((1, 2**15, 4), (2**16, 1, 4)), ((70000, 8),)],
    ids=["rows", "broadcast", "pdist"],
)
def test_tiles_peak_at_the_output_plus_two_gib(shapes, gradients, stand_in):
    inputs = [empty(*shape, requires_grad=gradients) for shape in shapes]
    with torchguard.guard(), stand_in.measure() as seen:
        result = torch.cdist(*inputs, p=1) if len(inputs) == 2 else torch.pdist(*inputs)
        run(lambda: result)
    assert seen.peak_bytes <= 4 * result.numel() * (3 if gradients else 1) + 2 * GIB


@pytest.mark.parametrize(
    "name", ["flash batch", "efficient heads", "reflect batch", "reflect channels", "pool2d batch"]
)
@pytest.mark.parametrize("gradients", [False, True])
def test_a_split_call_peaks_below_twice_the_unsplit_one(name, gradients, stand_in):
    last_safe, call, *marks = BOUNDARIES[name]
    if marks and RELEASE < (2, 1):
        pytest.skip("needs torch 2.1")
    with torch.set_grad_enabled(gradients):
        with stand_in.measure() as unsplit:
            run(lambda: call(last_safe))
        with torchguard.guard(), stand_in.measure() as split:
            run(lambda: call(last_safe + 1))
    assert split.peak_bytes <= 2 * unsplit.peak_bytes
    assert split.stream_waits == unsplit.stream_waits


@before(2, 15)
@since(1, 10)
def test_language_model_logits_are_split(stand_in):
    def step(length):
        logits, target = leaf(4, length, 2**17, dtype=torch.bfloat16), torch.zeros(4, length, dtype=torch.long).cuda()
        with stand_in.measure() as seen:
            run(lambda: F.cross_entropy(logits.transpose(1, 2), target))
        return seen

    plain = step(8193)
    with torchguard.guard() as report:
        step(4095)
        assert not report.fallbacks
        guarded = step(8193)
    assert set(report.fallbacks) == {*["softmax"] * (RELEASE >= (2, 4)), *["large_cross_entropy"] * (RELEASE < (2, 14))}
    assert guarded.peak_bytes <= 2 * plain.peak_bytes and guarded.stream_waits == plain.stream_waits + 1


@since(2, 1)
@pytest.mark.parametrize("gradients", [False, True])
def test_split_attention_keeps_the_layout_that_callers_view(gradients, small_threshold):
    small_threshold("attention", "planes", 3)
    query = leaf(7, 8, 2, 8, dtype=torch.half).transpose(1, 2)
    whole = F.scaled_dot_product_attention(query, query, query)
    with torchguard.guard() as report, torch.set_grad_enabled(gradients):
        split = F.scaled_dot_product_attention(query, query, query)
    assert report.fallbacks == {"attention": 1}
    assert split.stride() == whole.stride() and split.transpose(1, 2).view(7, 8, 16).shape == (7, 8, 16)


@since(2, 14)
def test_a_rerun_on_the_backward_thread_follows_the_block():
    with torchguard.guard() as report:
        x = leaf(N + 1, 1, 4, 4)
        run(lambda: checkpoint(F.fractional_max_pool2d, x, 2, (2, 2), use_reentrant=False))
    assert report.fallbacks == {"fractional_max_pool": 2}


def test_one_warning_for_each_line_and_every_fallback_in_the_report():
    with fallback_warnings() as warned, torchguard.guard() as report:
        x = empty(N + 1, 1, 4, 4)
        for _ in range(3):
            F.fractional_max_pool2d(x, 2, (2, 2))
        with torchguard.guard():
            F.fractional_max_pool2d(x, 2, (2, 2))
    assert [warning.filename for warning in warned] == [__file__] * 2
    assert str(warned[0].message).startswith("fractional_max_pool2d: running in tiles, because at this size")
    assert list(report.fallback_sites.values()) == [3, 1]
    assert f"tests/reroute/test_known_bad.py:{warned[0].lineno}" in str(report)


def test_the_strict_error_names_the_limit_and_the_way_out():
    with torchguard.guard(strict=True), pytest.raises(torchguard.UnsafeCallError) as caught:
        pool(2, N + 1, 1)
    for words in (
        "batch or channels above 65,535",
        "float32[65536, 1, 4, 4]",
        "Split the call",
        "turn strict mode off",
    ):
        assert words in str(caught.value)


@pytest.mark.parametrize("block", [torchguard.paused, lambda: torchguard.guard(skip=["layers"])])
def test_no_fallback_when_paused_or_skipped(block):
    torchguard.enable()
    with block(), raises_plainly(REFUSED_LAUNCH):
        pool(2, N + 1, 1)
