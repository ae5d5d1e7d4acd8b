"""Valid calls that some torch gets wrong. The rules, docs/known-bad.md, the tests and `doctor` read this."""

from __future__ import annotations

from ..runtime.releases import Backend
from .known_bugs import INT32, NOWHERE, Evidence, Example, Fallback, KnownBug, Symptom
from .known_bugs import pytorch_issue as _pytorch
from .known_bugs import pytorch_source as _source

GRID = 65536  # a launch may have one block fewer than this along y or z
UINT32 = 2**32
SHARED_MEMORY = 48 << 10
SMALL_BYTES = 32 << 20  # below this, asking the driver for free memory would cost more than it could save

CONFIRMED, REPRODUCED, REPORTED = Evidence.CONFIRMED, Evidence.REPRODUCED, Evidence.REPORTED
ON_2_11 = ((2, 11), (2, 12))  # the release that ran on a card
ROCM = (Backend.ROCM,)
CPU = (Backend.CPU,)
BOTH = (Backend.CUDA, Backend.ROCM)  # ROCm compiles the same source, and so has its errors of arithmetic and logic


def _huge(shape: str, code: str, bits: int = 31, grows: int = 1) -> Example:
    """On samples of 2^22 elements, whose result is `grows` times as large."""
    samples = 2 ** (bits - 22) // grows
    return Example(f"n, {shape}", code, samples * 13 // 16, samples + 3, "bfloat16", 22 if bits == 31 else 44)


IMAGE, VIDEO, AUDIO = "64, 256, 256", "16, 16, 128, 128", "64, 65536"
_CDIST = "torch.cdist(x, W({}), p=1)"
_PDIST, _PDIST_TAIL = "torch.pdist(x, p=1)[-45:]", "torch.pdist(x[-10:], p=1)"
_TRIANGULAR = (
    "torch.linalg.solve_triangular(W({0}, 2, 2) + 2 * eye(2), x.permute(1, 2, 0), upper=True).permute(2, 0, 1)"
)
_LOSS = "F.cross_entropy(x, labels(x), reduction='none')"
_MEAN_LOSS = "F.cross_entropy(x, labels(x))"

# fmt: off
DISTANCES = (
    KnownBug(
        "cdist", "cdist backward", "more than 1,048,560 distances", "distances", 16 * (GRID - 1) + 1,
        Symptom.REFUSED, _pytorch(49928), REPRODUCED, Example("n, 2", _CDIST.format("16, 2"), 65535, 65536),
        backward=True, fixed=(1, 8),
    ),
    KnownBug(
        "cdist", "cdist backward", "(batch - 1) x rows x rows x width reaches 2^31", "last_offset", INT32,
        Symptom.ILLEGAL_ACCESS, _pytorch(193099), CONFIRMED,
        Example("n, 128, 256", "torch.cdist(x, W(256, 256), p=1.5)", 256, 257, "float64", 20),
        backward=True, fixed=(2, 15), backends=BOTH,
    ),
    KnownBug(
        "cdist", "cdist", "2^31 distances or more", "distances", INT32, Symptom.ERROR_OR_WRONG, _pytorch(128791),
        CONFIRMED, Example("n, 3", _CDIST.format("46341, 3"), 46340, 46341, gib=11), fixed=(2, 15),
    ),
    KnownBug(
        "pdist", "pdist", "2^31 distances or more", "distances", INT32, Symptom.ERROR_OR_WRONG, _pytorch(128791),
        CONFIRMED, Example("n, 3", _PDIST, 65536, 65537, gib=11, reference=_PDIST_TAIL), fixed=(2, 15),
    ),
    KnownBug(
        "cdist", "cdist", "2^24 distances or more", "distances", 2**24, Symptom.ERROR_OR_WRONG, _pytorch(188006),
        REPORTED, Example("n, 3", _CDIST.format("4096, 3"), 4095, 4096), fixed=(2, 15), backends=ROCM,
    ),
    KnownBug(
        "pdist", "pdist", "2^24 distances or more", "distances", 2**24, Symptom.ERROR_OR_WRONG, _pytorch(188006),
        REPORTED, Example("n, 3", _PDIST, 5793, 5794, reference=_PDIST_TAIL), fixed=(2, 15), backends=ROCM,
    ),
    *(
        KnownBug(
            rule, f"{rule} backward", "a temporary of rows x rows x width elements exceeds free memory",
            "backward_bytes", SMALL_BYTES + 1, Symptom.NO_MEMORY, _pytorch(24345), CONFIRMED, example,
            when=lambda s: s.backward_bytes > s.free_bytes, backward=True, established=NOWHERE, backends=BOTH,
        )
        for rule, example in (
            ("cdist", Example("n, 512", _CDIST.format("8192, 512"), 32, 16384, gib=3)),
            ("pdist", Example("n, 512", _PDIST, 128, 12000, gib=3, reference=_PDIST_TAIL)),
        )
    ),
)

SOLVERS = (
    *(
        KnownBug(
            rule, call, "more than 65,536 matrices", "batch", 65537, Symptom.ERROR_OR_WRONG, _pytorch(196745),
            REPORTED, Example("n, 3, 3", code, 65536, 65537), backends=ROCM,
        )
        for rule, call, code in (
            ("inverse", "inverse", "torch.inverse(spd(x))"),
            ("solve", "solve, lu_solve", "torch.linalg.solve(spd(x), x)"),
        )
    ),
    KnownBug(
        "solve", "batched solve, lu_solve", "order or right-hand sides above 1,024", "batched_size", 1025,
        Symptom.REFUSED, _pytorch(36921), REPORTED,
        Example("2, 3, n", "torch.solve(x, spd(x[..., :3]))[0]", 1024, 1025),
        fallback=Fallback.CPU, since=(1, 4), fixed=(1, 10),
    ),
    KnownBug(
        "solve_triangular", "solve_triangular", "more than 524,280 right-hand sides, on the batched kernel",
        "right_hand_sides", 8 * (GRID - 1) + 1, Symptom.SOLVER_FAILS, _pytorch(79191), REPORTED,
        Example("n, 1, 2", _TRIANGULAR.format(1), 524280, 524281), when=lambda s: s.uses_batched_kernel,
        forms=("linalg",), since=(1, 11), fixed=(2, 3), toolkit_fixed=(12, 1),
    ),
    *(
        KnownBug(
            "solve_triangular", call,
            "more than 524,280 right-hand sides and two or more matrices, on the batched kernel",
            "right_hand_sides", 8 * (GRID - 1) + 1, Symptom.WRONG, _pytorch(187717), CONFIRMED,
            Example("n, 2, 2", code, 524280, 524289), when=lambda s: s.uses_batched_kernel and s.batch > 1,
            forms=(form,), since=(2, 3), toolkit_fixed=(13, 2),
        )
        for form, call, code in (
            ("linalg", "solve_triangular", _TRIANGULAR.format(2)),
            (
                "legacy", "triangular_solve",
                "torch.triangular_solve(x.permute(1, 2, 0), W(2, 2, 2) + 2 * eye(2))[0].permute(2, 0, 1)",
            ),
        )
    ),
    KnownBug(
        "eigh", "eigh, eigvalsh", "more than about 32,000 matrices", "batch", 32001, Symptom.SOLVER_FAILS,
        "https://github.com/mujocolab/mjlab/pull/732", CONFIRMED,
        Example("n, 3, 3", "torch.linalg.eigh(spd(x))[0]", 16000, 70000, gib=22), since=(2, 8), established=NOWHERE,
    ),
)

LOSSES = (
    KnownBug(
        "large_cross_entropy", "cross_entropy, nll_loss on (N, C)", "2^31 logits or more", "elements", INT32,
        Symptom.ILLEGAL_ACCESS, _pytorch(85786), REPORTED, Example("n, 2**17", _LOSS, 16383, 16384, "float16", 22),
        when=lambda s: not s.is_spatial, since=(1, 11), fixed=(1, 13), backends=BOTH,
    ),
    KnownBug(
        "large_cross_entropy", "cross_entropy, nll_loss on (N, C, d...)", "2^31 logits or more", "elements", INT32,
        Symptom.ASSERT, _pytorch(108345), REPORTED, Example("n, 4096, 1024", _LOSS, 511, 512, "float16", 22),
        when=lambda s: s.is_spatial, fixed=(2, 2), backends=BOTH,
    ),
    KnownBug(
        "large_cross_entropy", 'cross_entropy, nll_loss on (N, C, d...) with reduction="none"',
        "more than 2^32 logits", "elements", UINT32 + 1, Symptom.WRONG, _pytorch(111484), REPORTED,
        Example("n, 4096, 1024", _LOSS, 511, 1025, "float16", 44),
        when=lambda s: s.is_spatial and not s.is_reduced, fixed=(2, 2), backends=BOTH,
    ),
    KnownBug(
        "large_cross_entropy", "cross_entropy, nll_loss backward on (N, C, d...), reduced", "2^31 logits or more",
        "elements", INT32, Symptom.ILLEGAL_ACCESS, _pytorch(190139), CONFIRMED,
        Example("n, 4096, 1024", "x[:, 0] + zero(F.cross_entropy(x, labels(x), reduction='sum'))", 511, 700,
                "bfloat16", 40, is_reduced=True),
        when=lambda s: s.is_spatial and s.is_reduced, backward=True, fixed=(2, 14), backends=BOTH,
    ),
    KnownBug(
        "large_cross_entropy", "cross_entropy backward on (N, C, d...)", "more than 2^32 logits", "elements",
        UINT32 + 1, Symptom.WRONG_GRADIENT, _pytorch(188031), REPORTED,
        Example("n, 4096, 1024", _LOSS, 511, 1025, "float16", 44),
        when=lambda s: s.is_spatial, backward=True, fixed=(2, 4),  # from then on, the softmax rule sees it
        backends=BOTH,
    ),
    KnownBug(  # with fewer and no weights, the mean loss would have to exceed 32
        "half_precision_loss", "cross_entropy, nll_loss in float16",
        "a mean whose count or sum reaches 65,520, with weights or over 2,048 targets or more", "half_targets", 2,
        Symptom.WRONG, _pytorch(85791), REPORTED,
        Example("1, 10, n", _MEAN_LOSS, 1000, 70000, "float16", reference=_MEAN_LOSS),
        when=lambda s: s.half_targets >= 2048 or s.weight is not None, fallback=Fallback.FLOAT32_SUM, since=(2, 4),
        backends=BOTH, shows_in_result=True,
    ),
)

_ATTENTION = "scaled_dot_product_attention"
ATTENTION = (
    KnownBug(
        "attention", f"{_ATTENTION}, flash", "batch or heads above 65,535", "planes", GRID, Symptom.REFUSED,
        _pytorch(146704), REPRODUCED, Example("n, 1, 8, 32", "attend(x, 'flash')", 65535, 65536, "float16", 6),
        when=lambda s: s.is_flash, since=(2, 0), fixed=(2, 15),
    ),
    KnownBug(
        "attention", f"{_ATTENTION}, memory-efficient", "batch above 65,535", "planes", GRID, Symptom.REFUSED,
        _pytorch(146704), REPRODUCED, Example("n, 1, 8, 32", "attend(x, 'efficient')", 65535, 65536, gib=6),
        when=lambda s: s.batch > s.heads and s.is_efficient, since=(2, 0), fixed=(2, 8),
    ),
    KnownBug(
        "attention", f"{_ATTENTION}, memory-efficient", "batch above 65,535, with dropout", "planes", GRID,
        Symptom.ERROR, _pytorch(146704), REPRODUCED,
        Example("n, 1, 8, 32", "attend(x, 'efficient', dropout_p=1e-9)", 65535, 65536, gib=6),
        when=lambda s: s.batch > s.heads and s.drops_out and s.is_efficient, since=(2, 8), fixed=(2, 15),
    ),
    KnownBug(
        "attention", f"{_ATTENTION}, memory-efficient", "heads above 65,535", "planes", GRID, Symptom.REFUSED,
        _pytorch(142228), CONFIRMED, Example("n, 8, 32", "attend(x[None], 'efficient')[0]", 65535, 65536, gib=6),
        when=lambda s: s.heads >= s.batch and s.is_efficient, since=(2, 0), fixed=(2, 15),
    ),
    KnownBug(
        "attention", f"{_ATTENTION} backward, cuDNN", "batch or heads above 65,535", "planes", GRID,
        Symptom.CUDNN_FAILS, _source("cudnn/MHA.cpp"), CONFIRMED,
        Example("n, 1, 8, 32", "attend(x, 'cudnn')", 65535, 65536, "float16", 6),
        when=lambda s: s.is_cudnn, backward=True, since=(2, 3), established=ON_2_11,
    ),
    KnownBug(
        "attention", f"{_ATTENTION} backward, cuDNN", "2^31 elements or more", "padded_elements", INT32,
        Symptom.WRONG_GRADIENT, _source("cudnn/MHA.cpp"), CONFIRMED,
        Example("n, 16, 256, 128", "attend(x, 'cudnn', is_causal=True)", 4000, 4120, "bfloat16", 50),
        when=lambda s: s.is_cudnn, backward=True, since=(2, 3), established=ON_2_11,
    ),
    KnownBug(
        "attention", f"{_ATTENTION} backward, flash", "batch x heads x queries x max(width, 32) reaches 2^31",
        "padded_elements", INT32, Symptom.ILLEGAL_ACCESS, _source("transformers/cuda/attention_backward.cu"), CONFIRMED,
        Example("n, 16, 256, 128", "attend(x, 'flash', is_causal=True)", 4000, 4120, "bfloat16", 50),
        when=lambda s: s.is_flash, backward=True, since=(2, 0), established=ON_2_11,
    ),
    KnownBug(
        "attention", f"{_ATTENTION}, memory-efficient", "a mask of more than 2^32 queries x keys, or a slice of one",
        "mask_plane", UINT32 + 1, Symptom.WRONG, _pytorch(187227), CONFIRMED,
        Example("1, 1, n, 8", "attend(x, 'efficient', attn_mask=window(n, n))[..., -64:, :]", 65536, 69632, "float16",
                20, "attend(x[..., -128:, :], 'math', attn_mask=window(128, 128))[..., -64:, :]"),
        when=lambda s: s.is_efficient, since=(2, 1), fixed=(2, 14),
    ),
    KnownBug(
        "attention", f"{_ATTENTION} backward, memory-efficient",
        "dropout, and batch x heads x queries x keys of about 2^32 or more (2^31 for one sample)", "dropout_offset",
        UINT32, Symptom.WRONG_GRADIENT, _pytorch(192138), REPORTED,
        Example("n, 1, 4096, 8", "x + dropout_mismatch(x)", 200, 300, gib=2),
        when=lambda s: s.is_efficient, backward=True, since=(2, 1), fixed=(2, 14), established=((2, 8), (2, 14)),
        is_exact=True,
    ),
    KnownBug(
        "attention", f"{_ATTENTION}, memory-efficient",
        "no gradient, keys and values expanded over the heads, one query past a multiple of 32 or 64, and a mask or "
        "is_causal with more keys", "has_lone_query", 1, Symptom.WRONG, _pytorch(191937), REPORTED,
        Example("2, 4, n, 32", "attend(x, 'efficient', x[:, :1].expand_as(x), attn_mask=window(n, n))", 130, 129),
        when=lambda s: s.is_efficient and s.mixes_up_heads, fallback=Fallback.COPY_KEYS, since=(2, 2), fixed=(2, 14),
        established=((2, 8), (2, 14)),
    ),
    KnownBug(  # it takes a row whose scores are all below about -88, so the failure is never certain
        "attention", f"{_ATTENTION} backward, cuDNN before 9.26",
        "compute capability 9, no is_causal, and a key length of 64 modulo 128", "ends_in_half_a_tile", 1,
        Symptom.NAN_GRADIENT, _pytorch(196678), REPORTED,
        Example("2, 1, n, 64", "attend(x, 'cudnn', attn_mask=W(n, n) - 120)", 128, 192, "bfloat16"),
        when=lambda s: s.is_cudnn and s.cudnn_version < 92600, fallback=Fallback.OTHER_ATTENTION, backward=True,
        since=(2, 11), fixed=(2, 15), established=NOWHERE,
    ),
    KnownBug(
        "attention", f"{_ATTENTION}, cuDNN 9.19 to 9.25.0 but not 9.24.1", "compute capability 10 or 11, and one query",
        "decodes_on_blackwell", 1, Symptom.WRONG, _pytorch(193893), REPORTED,
        Example("64, 28, n, 128", "attend(x, 'cudnn', W(1, 4, 1200, 128).repeat(len(x), 1, 1, 1), enable_gqa=True)",
                2, 1, "bfloat16"),
        when=lambda s: s.is_cudnn and 91900 <= s.cudnn_version <= 92500 and s.cudnn_version != 92401,
        fallback=Fallback.OTHER_ATTENTION, since=(2, 11), fixed=(2, 14), established=NOWHERE,
    ),
    KnownBug(
        "attention", f"{_ATTENTION} backward, memory-efficient", "only the mask needs a gradient",
        "trains_only_the_mask", 1, Symptom.ILLEGAL_ACCESS, _pytorch(148476), REPORTED,
        Example("2, 1, 64, 64", "attend(W(2, 1, 64, 16) + zero(x.sum()) if n else W(2, 1, 64, 16), 'efficient', "
                "attn_mask=x)", 1, 0),
        when=lambda s: s.is_efficient, fallback=Fallback.TRAINED_QUERY, backward=True, forms=("whole",), since=(2, 1),
        fixed=(2, 14), established=((2, 6), (2, 14)),
    ),
)

CONVOLUTION = (
    KnownBug(  # the report gives no boundary. Its input has 1.8e9 elements, which is between 2^31 and 2^32 bytes
        "conv3d", "conv3d on cuDNN 9.8 to 9.14", "half precision, and about 2^30 elements or more", "elements", 2**30,
        Symptom.WRONG, _pytorch(163539), REPORTED,
        Example("1, 16, n, 1282, 722", "F.conv3d(x, W(16, 16, 1, 3, 3))[:, :, -1:]", 60, 124, "bfloat16", 20,
                "F.conv3d(x[:, :, -1:], W(16, 16, 1, 3, 3))"),
        when=lambda s: 90800 <= s.cudnn_version < 91500, fallback=Fallback.CHANNELS_LAST, since=(2, 7), fixed=(2, 9),
        established=NOWHERE,
    ),
)

POOLING = (
    KnownBug(
        "avg_pool", "avg_pool2d backward", "channels_last input, with any padding", "padding", 1,
        Symptom.WRONG_GRADIENT, _pytorch(188344), CONFIRMED,
        Example("2, 8, 9, 9", "F.avg_pool2d(last(x), 3, 1, n)", 0, 1),
        when=lambda s: s.is_channels_last, fallback=Fallback.CONTIGUOUS, backward=True, forms=("2d",), since=(1, 6),
        fixed=(2, 14), established=((2, 1), (2, 14)), backends=BOTH,
    ),
    KnownBug(
        "avg_pool", "avg_pool3d backward", "overlapping windows, and 2^31 elements or more", "elements", INT32,
        Symptom.ILLEGAL_ACCESS, _pytorch(188229), CONFIRMED, _huge(VIDEO, "F.avg_pool3d(x, 3, 2)"),
        when=lambda s: s.overlaps, backward=True, forms=("3d",), fixed=(2, 14), established=ON_2_11,
        backends=BOTH,
    ),
    KnownBug(
        "adaptive_pool", "adaptive_avg_pool1d, 2d", "input length x output length reaches 2^31", "span", INT32,
        Symptom.WRONG, _pytorch(176784), CONFIRMED,
        Example("1, 1, 2 * n + 1", "F.adaptive_avg_pool1d(x, n + 1)", 32766, 44100),
        fallback=Fallback.CPU, forms=("avg",), established=ON_2_11, backends=BOTH,
    ),
    KnownBug(
        "adaptive_pool", "adaptive_avg_pool1d, 2d backward", "transposed or channels_last input, from about 6,000 wide",
        "shared_bytes", SHARED_MEMORY + 1, Symptom.ERROR, _pytorch(70701), CONFIRMED,
        Example("1, n, 256", "F.adaptive_avg_pool1d(x.transpose(1, 2), 256)", 3000, 11000),
        when=lambda s: s.is_channels_last, fallback=Fallback.CONTIGUOUS, backward=True, forms=("avg",),
    ),
    KnownBug(
        "adaptive_pool", "adaptive_avg_pool1d, 2d backward", "transposed or channels_last input, from about 4,000 wide",
        "shared_bytes", SHARED_MEMORY * 2 // 3, Symptom.ERROR, _pytorch(70701), REPORTED,
        Example("1, n, 256", "F.adaptive_avg_pool1d(x.transpose(1, 2), 256)", 3000, 5950),
        when=lambda s: s.is_channels_last, fallback=Fallback.CONTIGUOUS, backward=True, forms=("avg",),
        established=NOWHERE,
    ),
    KnownBug(
        "adaptive_pool", "adaptive_avg_pool2d", "channels_last input of 2^31 elements or more", "elements", INT32,
        Symptom.ERROR, _pytorch(185788), CONFIRMED, _huge(IMAGE, "F.adaptive_avg_pool2d(last(x), 32)"),
        when=lambda s: s.is_channels_last, forms=("avg",), established=ON_2_11, backends=BOTH,
    ),
    KnownBug(
        "adaptive_pool", "adaptive_avg_pool2d backward", "2^31 elements or more", "elements", INT32,
        Symptom.ILLEGAL_ACCESS, _pytorch(188957), CONFIRMED, _huge(IMAGE, "F.adaptive_avg_pool2d(x, 32)"),
        backward=True, forms=("avg",), fixed=(2, 14), established=((2, 11), (2, 14)), backends=BOTH,
    ),
    KnownBug(
        "adaptive_pool", "adaptive_max_pool2d backward", "2^31 elements or more", "elements", INT32,
        Symptom.ILLEGAL_ACCESS, _pytorch(197461), CONFIRMED, _huge(IMAGE, "F.adaptive_max_pool2d(x, 32)"),
        backward=True, forms=("max",), fixed=(2, 16), established=((2, 11), (2, 15)), backends=BOTH,
    ),
    KnownBug(
        "fractional_max_pool", "fractional_max_pool2d, 3d", "batch or channels above 65,535", "planes", GRID,
        Symptom.REFUSED, _source("cuda/FractionalMaxPool2d.cu"), CONFIRMED,
        Example("n, 1, 4, 4", "F.fractional_max_pool2d(x, 2, (2, 2))", 65535, 65536),
    ),
)

_BILINEAR = "F.interpolate({}, scale_factor=2, mode='bilinear')"
RESAMPLING = (
    KnownBug(
        "interpolate", "bilinear interpolate", "channels_last, and 2^31 elements or more", "elements", INT32,
        Symptom.ERROR, _pytorch(185788), CONFIRMED, _huge(IMAGE, _BILINEAR.format("last(x)"), grows=4),
        when=lambda s: s.is_channels_last, forms=("bilinear",), fixed=(2, 14), established=((2, 8), (2, 14)),
        backends=BOTH,
    ),
    KnownBug(
        "interpolate", "bilinear interpolate backward", "2^31 elements or more", "elements", INT32, Symptom.REFUSED,
        _source("cuda/UpSampleBilinear2d.cu"), CONFIRMED, _huge(IMAGE, _BILINEAR.format("x"), grows=4),
        backward=True, forms=("bilinear",), established=ON_2_11,
    ),
    KnownBug(
        "interpolate", "1-D nearest interpolate", "2^31 elements or more", "elements", INT32, Symptom.ERROR,
        _source("cuda/UpSampleNearest1d.cu"), CONFIRMED, _huge(AUDIO, "F.interpolate(x, scale_factor=2)", grows=2),
        forms=("nearest1d",), established=ON_2_11, backends=BOTH,
    ),
    KnownBug(
        "interpolate", "antialiased interpolate", "shrinking so far that shared memory runs out, as by 100",
        "shrinkage", 8, Symptom.ERROR, "https://github.com/pytorch/vision/issues/7671", CONFIRMED,
        Example("1, 1, 4000, 4000", "F.interpolate(x, (4000 // n,) * 2, mode='bicubic', antialias=True)", 4, 100),
        fallback=Fallback.CPU, forms=("antialias",), since=(1, 11), fails_with="Too much shared memory required",
    ),
    KnownBug(
        "grid_sample", "grid_sample through cuDNN 8", "batch above 65,535", "batch", GRID, Symptom.CUDNN_FAILS,
        _pytorch(88380), REPORTED, Example("n, 1, 3, 3", "F.grid_sample(x, grid(x), align_corners=True)", 65535, 65536),
        when=lambda s: 0 < s.cudnn_version < 90000, fixed=(2, 4),
    ),
    KnownBug(
        "grid_sample", "grid_sample through cuDNN before 9.19", "batch above 65,535", "batch", GRID,
        Symptom.CUDNN_FAILS, _pytorch(88380), REPORTED,
        Example("n, 1, 3, 3", "F.grid_sample(x, grid(x), align_corners=True)", 65535, 65536),
        when=lambda s: 0 < s.cudnn_version < 91900, since=(2, 4), fixed=(2, 11), established=NOWHERE,
    ),
)

_PAD = "F.pad({}, ({},) * {}, mode='{}')"
_PADDINGS = (
    ("reflection_pad", "reflect", "1d", AUDIO, False),
    ("reflection_pad", "reflect", "2d", IMAGE, False),
    ("reflection_pad", "reflect", "3d", VIDEO, False),
    ("replication_pad", "replicate", "2d", IMAGE, False),
    ("replication_pad", "replicate", "3d", VIDEO, True),
)
PADDING = (
    KnownBug(
        "reflection_pad", "1-D reflection padding, stft", "batch or channels above 65,535", "planes", GRID,
        Symptom.REFUSED, _pytorch(165861), REPRODUCED,
        Example("n, 1, 4", _PAD.format("x", 1, 2, "reflect"), 65535, 65536),
        forms=("1d",), fixed=(2, 10),
    ),
    KnownBug(
        "reflection_pad", "1-D reflection padding, stft backward", "batch or channels above 65,535", "planes", GRID,
        Symptom.REFUSED, _pytorch(185024), CONFIRMED,
        Example("n, 1, 4", _PAD.format("x", 1, 2, "reflect"), 65535, 65536),
        backward=True, forms=("1d",), since=(2, 10), fixed=(2, 13),
    ),
    *(
        bug
        for rule, mode, form, shape, backward in _PADDINGS
        for call, sides in [(f"{form[0]}-D {rule[:-4]} padding{' backward' * backward}", 2 * int(form[0]))]
        for bug in (
            KnownBug(
                rule, call, "2^31 elements or more", "elements", INT32, Symptom.ERROR, _pytorch(147118), CONFIRMED,
                _huge(shape, _PAD.format("x", 1, sides, mode)), backward=backward, forms=(form,), established=ON_2_11,
                backends=BOTH,
            ),
            KnownBug(
                rule, call, "a view whose strides reach 2^31 elements", "reach", INT32, Symptom.ERROR, _pytorch(147118),
                CONFIRMED, _huge(shape, _PAD.format("x[..., :4]", 1, sides, mode)),
                fallback=Fallback.CONTIGUOUS, backward=backward, forms=(form,), established=ON_2_11, backends=BOTH,
            ),
        )
    ),
)

_SCANS = "cumsum, cumprod, logcumsumexp"
ROWS = (
    *(
        bug
        for form, since, code in (
            ("layer_norm", (0, 0), "F.layer_norm(x, x.shape[-{0}:], P(*x.shape[-{0}:]))"),
            ("rms_norm", (2, 9), "F.rms_norm(x, x.shape[-{0}:], P(*x.shape[-{0}:]))"),
        )
        for bug in (
            KnownBug(
                "layer_norm", form, "more than 2^32 elements", "elements", UINT32 + 1, Symptom.WRONG, _pytorch(181555),
                CONFIRMED, _huge("1024, 4096", code.format(1), bits=32), forms=(form,), since=since, fixed=(2, 13),
                established=((2, 11), (2, 13)), backends=BOTH,
            ),
            KnownBug(
                "layer_norm", f"{form} backward",
                "more than 65,536 narrow rows, and a trained weight of several dimensions or a trained bias alone",
                "rows", 65537, Symptom.ERROR, _pytorch(192016), CONFIRMED,
                Example("n, 4, 48", code.format(2), 65536, 65537), when=lambda s: s.has_odd_parameters and s.is_narrow,
                fallback=Fallback.FLATTEN, backward=True, forms=(form,), since=max(since, (2, 8)), fixed=(2, 15),
                established=((2, 8), (2, 15)), backends=BOTH,
            ),
        )
    ),
    KnownBug(
        "layer_norm", "layer_norm", "2^23 rows or more, whose width is not a multiple of 4", "rows", 2**23,
        Symptom.WRONG, _pytorch(184826), REPORTED, Example("n, 3", "F.layer_norm(x, [3])", 2**23 - 1, 2**23 + 64),
        when=lambda s: s.width % 4 > 0, forms=("layer_norm",), fixed=(2, 14), established=((2, 10), (2, 13)),
        backends=ROCM,
    ),
    KnownBug(
        "softmax", "softmax, log_softmax, and so cross_entropy, backward",
        "more than 2^32 elements, not along the last dimension", "elements", UINT32 + 1, Symptom.WRONG_GRADIENT,
        _pytorch(188031), CONFIRMED, _huge(IMAGE, "x.softmax(1)", bits=32), when=lambda s: not s.is_along_last,
        backward=True, fixed=(2, 15), backends=BOTH,
    ),
    KnownBug(
        "softmax", "softmax, log_softmax", "float64, several rows, and most odd widths from 513 to 1,021",
        "odd_float64_width", 513, Symptom.WRONG, _pytorch(143644), REPORTED,
        Example("4, n", "x.softmax(1)", 511, 517, "float64"), when=lambda s: s.odd_float64_width % 32 != 31,
        fallback=Fallback.PAD, since=(2, 4), fixed=(2, 7),
    ),
    KnownBug(
        "softmax", "softmax, log_softmax", "float64, several rows, and an odd width from 513 to 1,023",
        "odd_float64_width", 513, Symptom.ILLEGAL_ACCESS, _pytorch(154634), REPORTED,
        Example("9, n", "x.softmax(1)", 511, 1017, "float64"), fallback=Fallback.PAD, since=(2, 4), fixed=(2, 8),
        established=NOWHERE, backends=(Backend.ROCM, Backend.CUDA),
    ),
    KnownBug(
        "cumsum", "cumsum backward", "more than 2^32 elements, not along the last dimension", "elements", UINT32 + 1,
        Symptom.WRONG_GRADIENT, _source("cuda/ScanUtils.cuh"), CONFIRMED, _huge("16, 512, 512", "x.cumsum(1)", bits=32),
        when=lambda s: not s.is_along_last, backward=True, forms=("cumsum",), established=ON_2_11, backends=BOTH,
    ),
    KnownBug(
        "cumsum", _SCANS, "more than 2^32 elements, along an inner dimension", "last_start", UINT32, Symptom.WRONG,
        _pytorch(167086), REPORTED, _huge("16, 512, 512", "x.cumsum(1)", bits=32),
        when=lambda s: not s.is_along_last, fixed=(2, 10), established=((2, 4), (2, 10)), backends=BOTH,
    ),
    KnownBug(
        "cumsum", _SCANS, "more than 2^32 elements in several rows, along the last dimension", "last_start", UINT32,
        Symptom.WRONG, _pytorch(143486), REPORTED, _huge("512, 512, 16", "x.cumsum(-1)", bits=32),
        when=lambda s: s.is_along_last, fixed=(2, 7), established=((2, 4), (2, 7)), backends=BOTH,
    ),
    KnownBug(
        "cummax", "cummax, cummin", "2^31 elements or more, along the last dimension", "elements", INT32,
        Symptom.ILLEGAL_ACCESS, _source("cuda/ScanUtils.cuh"), CONFIRMED,
        Example("n, 16, 512, 512", "x.cummax(-1)[0]", 416, 515, "bfloat16", 40), when=lambda s: s.is_along_last,
        established=ON_2_11, backends=BOTH,
    ),
    KnownBug(
        "cummax", "cummax, cummin", "more than 2^32 elements, along an inner dimension", "last_start", UINT32,
        Symptom.WRONG, _pytorch(167086), REPORTED,
        Example("n, 16, 512, 512", "x.cummax(1)[0]", 832, 1027, "bfloat16", 72),
        when=lambda s: not s.is_along_last, established=((2, 4), (2, 17)), backends=BOTH,
    ),
    KnownBug(
        "arange", "arange", "more than 2^32 elements", "elements", UINT32 + 1, Symptom.WRONG, _pytorch(197673),
        CONFIRMED,
        Example("1,", "torch.arange(n, device=x.device)[-9:] - n", 2**32, 2**32 + 5, gib=34,
                reference="torch.arange(-9, 0)"),
        fixed=(2, 15), established=((2, 10), (2, 15)), backends=BOTH,
    ),
    KnownBug(
        "large_embedding_bag", 'embedding_bag backward, mode="max"', "int32 ids, and a table of 2^31 elements or more",
        "elements", INT32, Symptom.ILLEGAL_ACCESS, _pytorch(188467), CONFIRMED,
        Example("n, 1024", "F.embedding_bag(each_row(x), x, mode='max')", 2**21 - 1, 2**21 + 2**18, "float16", 50),
        when=lambda s: s.takes_max_by_int32, fallback=Fallback.LONG_INDICES, backward=True, fixed=(2, 14),
        established=ON_2_11, backends=BOTH,
    ),
    KnownBug(
        "rnn", "LSTM, GRU and RNN on cuDNN", "65,536 steps or more", "steps", GRID, Symptom.CUDNN_FAILS,
        _pytorch(133751), CONFIRMED, Example("2, n, 2", "gru(x)", 65535, 65536), when=lambda s: s.uses_cudnn,
        fallback=Fallback.NO_CUDNN, established=((2, 4), (2, 12)),
    ),
)

_AFTER_A_NORM = "F.conv2d(F.instance_norm(x), {})"
_SHIFTS = "torch.stack([eye(3), eye(3).roll(n, 1).triu()])"
# Older releases have some of these too, but no hooks.
ON_THE_CPU = (
    KnownBug(
        "batch_norm", "instance_norm, batch_norm backward",
        "a size of 1, as with one sample, and a channels_last gradient for contiguous input, or the reverse",
        "mixes_layouts", 1, Symptom.WRONG_GRADIENT, _source("Normalization.cpp"), REPRODUCED,
        Example("n, 4, 5, 6", _AFTER_A_NORM.format("last(W(3, 4, 3, 3))"), 2, 1,
                reference=_AFTER_A_NORM.format("W(3, 4, 3, 3)")),
        fallback=Fallback.GRADIENT_LIKE_INPUT, backward=True, since=(2, 4), established=((2, 4), (2, 17)), backends=CPU,
    ),
    KnownBug(
        "half_precision_loss", "cross_entropy, nll_loss in half precision",
        "a float16 mean whose count or sum reaches 65,520, or many targets of which some are ignored",
        "half_targets", 2, Symptom.WRONG,
        _pytorch(61523), REPRODUCED, Example("n, 10", _MEAN_LOSS, 1000, 70000, "float16", reference=_MEAN_LOSS),
        fallback=Fallback.FLOAT32_SUM, since=(2, 4), backends=CPU, shows_in_result=True,
    ),
    KnownBug(
        "fused_optimizer", "fused SGD", "float16 or bfloat16 weights of 16 elements or more (8 on Arm)",
        "has_half_precision", 1, Symptom.WRONG_UPDATE, _pytorch(191763), REPRODUCED,
        Example("n,", "update('SGD', x, True)", 7, 64, "bfloat16", reference="update('SGD', x, False)"),
        fallback=Fallback.FLOAT32_UPDATE, forms=("sgd",), since=(2, 4), fixed=(2, 14), backends=CPU,
    ),
    KnownBug(
        "fused_optimizer", "fused Adam, AdamW, Adagrad, SGD",
        "a weight with gaps, or whose gradient or state has another layout", "mixes_layouts", 1, Symptom.WRONG_UPDATE,
        _source("cpu/FusedAdamKernel.cpp"), REPRODUCED,
        Example("4, 3, n, n", "update('Adam', last(x), True)", 1, 2, reference="update('Adam', x, False)"),
        fallback=Fallback.CONTIGUOUS_UPDATE, since=(2, 4), established=((2, 4), (2, 17)), backends=CPU,
    ),
    KnownBug(
        "lstsq", "linalg.lstsq", "the default driver, and a rank-deficient matrix whose rank it underestimates",
        "uses_gelsy", 1, Symptom.WRONG, _pytorch(187411), REPRODUCED,
        Example("2, 3, 1", f"torch.linalg.lstsq({_SHIFTS}, x)[0]", 0, 1, reference=f"torch.linalg.pinv({_SHIFTS}) @ x"),
        fallback=Fallback.SVD, since=(2, 4), fixed=(2, 14), backends=CPU, shows_in_result=True,
    ),
)
# fmt: on

KNOWN_BUGS = (
    *LOSSES,
    *DISTANCES,
    *SOLVERS,
    *ATTENTION,
    *CONVOLUTION,
    *POOLING,
    *RESAMPLING,
    *PADDING,
    *ROWS,
    *ON_THE_CPU,
)
