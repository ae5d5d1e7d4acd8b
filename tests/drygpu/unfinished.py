"""Captures that never ended well, and what they leave behind in torch.

Until `capture_end` succeeds, torch may keep its allocator and its generator in capture mode, and `torch.cuda.graph`
may leave its side stream current. On torch 2.4 even `empty_cache` then fails, in every later test.
"""

import contextlib
import ctypes
import warnings

import torch

_RELAXED = 2
_runtime = ctypes.CDLL(None)
_streams = {}  # by graph


def watch_captures():
    """Wrap the base class, which leaves `torch.cuda.CUDAGraph` as the product would find it on a card."""
    base = torch._C._CUDAGraph
    end_name = "capture_end_pre" if hasattr(base, "capture_end_pre") else "capture_end"
    begin, end = base.capture_begin, getattr(base, end_name)

    def capture_begin(graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        _streams[graph] = torch.cuda.current_stream()

    def capture_end(graph):
        end(graph)
        _streams.pop(graph, None)

    base.capture_begin = capture_begin
    setattr(base, end_name, capture_end)


def end_captures():
    """The runtime must have abandoned them. Each graph ends an empty capture instead, so that torch tidies up."""
    while _streams:
        graph, stream = _streams.popitem()
        with torch.cuda.device(stream.device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.set_stream(stream)
            _runtime.cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), _RELAXED)
            with contextlib.suppress(RuntimeError):  # recent releases have tidied up already, and say so
                torch._C._CUDAGraph.capture_end(graph)
            _runtime.drygpu_heal()
            torch.cuda.set_stream(torch.cuda.default_stream())
