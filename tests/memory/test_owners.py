"""Which model holds the memory, and causes that look like others."""

import gc
import weakref

import pytest
import torch
from torch import nn

from torchguard.memory import waste

from ..support import empty, said_in, since
from .scenes import GIB, MIB, causes_in, guarded, note_of, room_for, rows_of

pytestmark = [
    pytest.mark.cuda,
    since(2, 4),
    pytest.mark.usefixtures("empty_card"),
    pytest.mark.filterwarnings("ignore"),
]


def mlp(layers):
    """Each takes 64 MiB, and keeps 128 MiB of a batch."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(layers)))
    return model.to_empty(device="cuda")


def batch(rows=8192):
    return empty(rows, 4096)


def fits(run, *arguments):
    gc.collect()
    with guarded():
        run(*arguments)


def test_a_teacher_and_a_frozen_model_that_the_gradients_have_to_pass():
    teacher, student = mlp(16), mlp(1)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)

    def distil(mended):
        with torch.set_grad_enabled(not mended):
            target = teacher(batch())
        (student(batch()) * target).sum().backward()
        optimizer.step()

    with room_for(1.5 * GIB):
        note = note_of(lambda: distil(False) or (teacher, student))
        assert causes_in(note) == {"untrained"} and "`teacher` (Sequential) keeps" in note and "in teacher.*" in note
        fits(distil, True)
        assert "no_grad" not in note_of(lambda: teacher(student(batch())).sum().backward() or optimizer)


def test_folds_in_a_list():
    def cross_validate(keeps):
        folds = []
        for _ in range(6):
            model = mlp(4)
            model(batch(8)).sum().backward()
            folds.append(model if keeps else None)

    with room_for(1.9 * GIB):
        note = note_of(cross_validate, True)
        assert "idle" in causes_in(note) and "`folds[0]` (Sequential), `folds[1]`" in note
        fits(cross_validate, False)


def test_an_old_copy_behind_a_scheduler():
    def run_a_cell_twice(mended):
        for _ in range(2):
            model = mlp(8)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            model(batch(8)).sum().backward()
            optimizer.step()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            if mended:
                del scheduler
                gc.collect()

    with room_for(3.5 * GIB):
        note = note_of(run_a_cell_twice, False)
        assert causes_in(note) == {"idle"} and "`scheduler.optimizer` (AdamW) holds 2.0 GiB" in note
        fits(run_a_cell_twice, True)


def test_lists_that_a_hook_fills_on_each_layer_are_added_up():
    model = mlp(16)

    def record(mended):
        for layer in model:
            layer.seen = []
        hooks = [
            layer.register_forward_hook(lambda own, _, y: own.seen.append(y[:1].cpu() if mended else y))
            for layer in model
        ]
        try:
            with torch.no_grad():
                for _ in range(20):
                    model(batch(512))
        finally:
            for hook in hooks:
                hook.remove()

    with room_for(GIB):
        note = note_of(record, False)
        assert causes_in(note) == {"results"} and "`Sequential.*.seen` holds" in note
        fits(record, True)


def test_a_steps_own_window_of_losses():
    cell = mlp(1)

    def train(window):
        hidden = batch()
        for _ in range(32 // window):
            hidden, loss = hidden.detach(), 0
            for _ in range(window):
                hidden = cell(hidden)
                loss = loss + hidden.mean()
            loss.backward()

    with room_for(1.5 * GIB):
        note = note_of(train, 32)
        assert "earlier" not in note and note.index("call backward() after fewer") < note.index(".detach()")
        fits(train, 4)


@pytest.mark.parametrize("layers, is_named", [(7, True), (32, False)])
def test_a_leak_is_named_only_if_the_step_would_fit_without_it(layers, is_named):
    model = mlp(layers)

    def train(leaks):
        kept = [empty(32 * MIB) for _ in range(4 * leaks)]
        return model(batch()), kept

    with room_for(1.25 * GIB):
        note = note_of(train, True)
        assert ("`kept` holds" in note) == is_named, note
        fits(train, False) if is_named else note_of(train, False)


def test_no_cause_is_named_where_none_stands_out():
    def scatter():
        a, b, c, d, e = (empty(50 * MIB) for _ in range(5))
        return mlp(1)(empty(4096, 4096)), a, b, c, d, e

    with room_for(1100 * MIB):
        assert not causes_in(note_of(scatter))


def test_one_sample_is_not_told_to_shrink_its_batch():
    model = mlp(16)
    with room_for(GIB):
        note = note_of(lambda: model(empty(1, 8192, 4096)))
    assert "One sample is too large" in note and "fewer" not in note


def test_the_idle_pool_of_a_graph():
    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            empty(200 * MIB).fill_(1)
        return graph

    with room_for(GIB):
        graph = capture()
        note = note_of(lambda: empty(100 * MIB))
        assert (
            causes_in(note) == {"pools"} and rows_of(note)["private pools"] == 800 * MIB and "temporaries" not in note
        )
        del graph
        fits(empty, 100 * MIB)


def raising(error):
    with pytest.raises(type(error)), guarded():
        raise error
    return said_in(error)


WORDINGS = [
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1165',
    "CUDA driver error: out of memory",
    "Triton Error [CUDA]: out of memory",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
]


@pytest.mark.parametrize("text", WORDINGS)
def test_the_other_wordings_of_a_full_card(text, stand_in):
    hoard = empty(GIB)
    with room_for(0):
        said = raising(RuntimeError(text))
    assert f"hoard, float32[{len(hoard)}]" in said and "doctor" not in said


def test_a_full_second_card(stand_in):
    x = torch.ones(8, device="cuda:1")
    with torch.cuda.device(1):
        occupied = stand_in.occupied(torch.cuda.mem_get_info()[0] - 2 * MIB)
        occupied.__enter__()
    said = raising(RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"))
    occupied.__exit__(None, None, None)
    assert "another process" in said and "doctor" not in said and x.device.index == 1


def message(allocated="3.00 GiB", free="100.00 MiB", cached="30.00 MiB", clause=""):
    empty(1)
    return torch.cuda.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 4.00 GiB of which {free} is "
        f"free. {clause}Of the allocated memory {allocated} is allocated by PyTorch, and {cached} is reserved by "
        "PyTorch but unallocated."
    )


def test_wsl2():
    said = raising(message("5.00 GiB", "0 bytes", clause="this process has 17179869184.00 GiB memory in use. "))
    assert "JAX" not in said and "host memory" in said
    assert "JAX" in raising(message("500.00 MiB", clause="this process has 3.90 GiB memory in use. "))


def test_the_fraction_is_named_only_where_torch_says_so():
    assert "set_per_process_memory_fraction" in raising(message("1.00 GiB", "2.90 GiB", clause="1.10 GiB allowed; "))
    said = raising(message("1.00 GiB", "2.90 GiB"))
    assert "set_per_process_memory_fraction" not in said and "The card had room" in said


def test_a_size_that_is_garbage():
    assert "sizes is garbage" in raising(
        torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate more than 1EB memory.")
    )


def test_the_advice_on_fragments_suits_the_platform_and_keeps_other_options(monkeypatch):
    fragmented = {"allocated": "1.00 GiB", "cached": "2.80 GiB"}
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    assert "Add expandable_segments:True to PYTORCH_CUDA_ALLOC_CONF" in raising(message(**fragmented))
    monkeypatch.setattr(waste.torch.version, "hip", "6.2")
    said = raising(message(**fragmented))
    assert "is fragmented" in said and "expandable_segments:True" not in said


def test_counting_garbage_runs_no_finalizer():
    class Cycle:
        def __del__(self):
            finalized.append(True)

    finalized = []
    gc.set_threshold(10**9)
    cycle = Cycle()
    cycle.itself, cycle.tensor, reference = cycle, empty(256 * MIB), weakref.ref(cycle)
    del cycle
    assert rows_of(note_of(empty, 2**40))["garbage"] == GIB and not finalized and reference() is not None
    gc.collect()
    assert finalized
