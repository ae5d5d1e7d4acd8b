"""Questions to the GPU."""

import pytest
import torch

from torchguard.runtime import device, internals

from ..support import output_of, since


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: device-side assert triggered",
        "Triton Error [CUDA]: an illegal memory access was encountered",
        "CUDA driver error: invalid argument",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support the graph.",
        "transform: failed to synchronize: cudaErrorAssert: device-side assert triggered",
    ],
)
def test_what_counts_as_a_kernel_failure(text):
    assert device.is_kernel_failure(RuntimeError(text))
    assert not device.is_kernel_failure(RuntimeError(f"shapes differ\n{text}"))


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "Triton Error [CUDA]: out of memory"])
def test_lack_of_memory_does_not(text):
    assert not device.is_kernel_failure(RuntimeError(text))


def test_a_triton_kernel_is_named_through_its_launcher():
    source = """if 1:
        import sys, traceback
        class CudaLauncher:
            def __call__(self):
                return [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        class JITFunction:
            def run(self):
                return CudaLauncher()()
    """

    def add_kernel():
        pass

    names = {}
    for module in ("triton.runtime.jit", "mine"):
        exec(source, namespace := {"__name__": module})
        function = namespace["JITFunction"]()
        function.fn = add_kernel
        names[module] = internals.frames.triton_kernel_launched_by(function.run())
    assert names == {"triton.runtime.jit": "add_kernel", "mine": None}


@since(2, 4)
@pytest.mark.cuda
@pytest.mark.slow
def test_cdist_with_gradients_under_a_pluggable_allocator(tmp_path):
    import subprocess

    source = """
        #include <stddef.h>
        #include <dlfcn.h>
        static void *find(const char *name) { return dlsym(dlopen(RUNTIME, RTLD_LAZY), name); }
        void *take(size_t size) { void *p = 0; ((int (*)(void **, size_t))find("cudaMalloc"))(&p, size); return p; }
        void give_back(void *p) { ((int (*)(void *))find("cudaFree"))(p); }
    """
    runtime = "0" if torch.cuda.get_device_name() == "drygpu" else f'"libcudart.so.{torch.version.cuda.split(".")[0]}"'
    library = tmp_path / "allocator.so"
    command = ["gcc", "-shared", "-fPIC", f"-DRUNTIME={runtime}", "-x", "c", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=source, text=True, check=True)
    code = f"""
        import os, torch, torchguard
        torch.cuda.change_current_allocator(torch.cuda.CUDAPluggableAllocator({str(library)!r}, "take", "give_back"))
        report = torchguard.enable()
        x = torch.zeros(1024, 64, device="cuda", requires_grad=True)
        torch.cdist(x, x, p=1).sum().backward()
        print(report.checks, report.unchecked, flush=True)
        os._exit(0)  # torch can abort if Python shuts down while its backward thread is still tidying up
    """
    assert output_of(code) == "{'cdist': 1} {}"
