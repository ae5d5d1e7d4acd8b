"""The device. The first two are asked at every check, where their public wrappers would cost more than the answer."""

from __future__ import annotations

from ..installed import BUILD
from ..releases import Backend
from .names import never, private

stream_is_capturing = sync_debug_mode = set_cudnn_enabled = never
if BUILD.backend is not Backend.CPU:
    stream_is_capturing = private("torch._C._cuda_isCurrentStreamCapturing", (1, 12)) or never
    sync_debug_mode = private("torch._C._cuda_get_sync_debug_mode", (1, 10)) or never
    set_cudnn_enabled = private("torch._C._set_cudnn_enabled", (1, 5))  # the public switch resets other flags too

when_started = private("torch.cuda._lazy_call", (1, 5))  # it calls a function once CUDA has been started

ASSERT_ASYNC = "torch._assert_async"
assert_on_device = private(ASSERT_ASYNC, (1, 9))
