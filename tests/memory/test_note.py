"""Causes that need no model, and what the explainer must not do."""

import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import torchguard
from torchguard.memory import allocator
from torchguard.messages import notes

from ..support import RELEASE, empty, python, script, since
from .scenes import GIB, MIB, causes_in, guarded, note_of, room_for, rows_of, with_one_sample_of
from .workloads import WORKLOADS, with_checkpoints

pytestmark = [
    pytest.mark.cuda,
    since(2, 4),
    pytest.mark.usefixtures("empty_card"),
    pytest.mark.filterwarnings("ignore"),
]

ENCODER = WORKLOADS["encoder"]


def too_much():
    return empty(2**40)


def test_the_error_keeps_its_type_and_text_and_gains_one_note():
    with pytest.raises(torch.cuda.OutOfMemoryError) as plain:
        too_much()
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught, guarded(), guarded():
        too_much()
    assert (caught.type, caught.value.args) == (plain.type, plain.value.args)
    assert len(notes.own_notes(pickle.loads(pickle.dumps(caught.value)))) == 1


def test_attention_on_the_math_kernel():
    query = empty(4, 8, 4096, 64, dtype=torch.float64)
    with room_for(GIB):
        note = note_of(lambda: F.scaled_dot_product_attention(query, query, query))
        assert (
            causes_in(note) == {"huge request"}
            and "They need a narrower dtype." in note
            and "float64[4, 8, 4096, 64]" in note
        )
        halved = query.half()
        with guarded():
            F.scaled_dot_product_attention(halved, halved, halved)


def test_a_tensor_that_grows_by_cat():
    def gather():
        everything = empty(0, MIB)
        for _ in range(100):
            everything = torch.cat([everything, empty(5, MIB)])

    with room_for(GIB):
        note = note_of(gather)
    assert "`everything`" in note and "Each cat makes" in note


def test_an_inline_loader_over_a_list_still_gives_the_batch():
    def train():
        for batch in DataLoader([torch.ones(length) for length in (4, 4, 4, 4, 4, 400)], 2, collate_fn=ENCODER.pad):
            empty(batch.numel(), MIB)

    with room_for(GIB):
        note = note_of(train)
    assert "This batch is [2, 400], and 2 others were at most [2, 4]" in note and "samples 4, 5" in note


def test_a_model_that_is_built_on_the_gpu():
    with room_for(100 * MIB), torch.device("cuda"):
        note = note_of(ENCODER.make_model)
    assert "batch" not in causes_in(note) and "Encoder is being built" in note


def test_parameters_that_have_never_had_a_gradient_need_no_state():
    backbone, head = ENCODER.model(), torch.nn.Linear(1000, 2).cuda()
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()])

    def step(size):
        with torch.no_grad():
            features = backbone(ENCODER.batch(size))
        head(features).sum().backward()
        optimizer.step()

    step(1)
    with room_for(400 * MIB):
        assert "never fits" not in causes_in(note_of(step, 256))


@pytest.mark.slow
def test_in_a_notebook(tmp_path):
    pytest.importorskip("IPython")
    cells = [
        "import torch, torchguard; torchguard.enable(); free = torch.cuda.mem_get_info()[0]",
        "def fail():\n    held = torch.empty(free // 6, device='cuda'); raise KeyError\nfail()",
        "x = torch.empty(free // 8, device='cuda')",
        "1 / 0",
        "import gc; gc.collect(); x = torch.empty(free // 8, device='cuda'); print('it ' + 'fits')",
    ]
    code = f"import IPython\nfor cell in {cells!r}: IPython.InteractiveShell.instance().run_cell(cell)"
    finished = python(script(tmp_path, code))
    assert "The traceback of an earlier KeyError" in finished.stdout and "it fits" in finished.stdout, finished.stderr


FRAGMENTS = """
    import torch, torchguard
    torchguard.enable()
    def gibibytes(count):
        return torch.empty(int(count * 2**30), dtype=torch.uint8, device="cuda")
    torch.cuda.set_per_process_memory_fraction(4.2 * 2**30 / torch.cuda.get_device_properties(0).total_memory)
    gibibytes(4)
    pieces = [gibibytes(0.25) for _ in range(16)]
    del pieces[::2]
    gibibytes(1)
"""


@pytest.mark.slow
def test_fragmentation(tmp_path):
    path = script(tmp_path, FRAGMENTS)
    note = python(path).stderr.rpartition("torchguard: ")[2]
    assert "fragmentation" in causes_in(note) and "2.0 GiB is free in torch's cache" in note
    assert "will not help" not in note
    mended = python(path, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert mended.returncode == 0, mended.stderr


FIRST_MATMUL = """
    import torch, torchguard
    torchguard.enable()
    x = torch.ones(8, 8, device="cuda")
    hoard = torch.empty(torch.cuda.mem_get_info()[0] - 4 * 2**20, dtype=torch.uint8, device="cuda")
    x @ x
"""


@pytest.mark.slow
def test_cublas_on_a_full_card(stand_in, tmp_path):
    printed = python(script(tmp_path, FIRST_MATMUL)).stderr
    assert "the GPU's memory went to" in printed and "`hoard`" in printed and "--locate" not in printed
    assert "CUBLAS_STATUS_NOT_INITIALIZED" in printed or RELEASE > (2, 14)  # which asks for its workspace first


@pytest.mark.parametrize("status", ["NOT_INITIALIZED", "ALLOC_FAILED"])
@pytest.mark.parametrize("is_full", [False, True])
def test_a_librarys_failure_is_put_down_to_memory_only_on_a_full_card(status, is_full, stand_in):
    weights = empty(GIB)
    with room_for(0 if is_full else GIB), pytest.raises(RuntimeError) as caught, guarded():
        raise RuntimeError(f"CUDA error: CUBLAS_STATUS_{status} when calling `cublasCreate(handle)`")
    assert (f"weights, float32[{len(weights)}]" in "".join(notes.notes_of(caught.value))) == is_full


def test_the_figures_of_a_driver_that_tells_each_process_apart():
    empty(1)
    text = (
        "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 23.64 GiB of which 100.00 MiB "
        "is free. Process 4021 has 20.00 GiB memory in use. Including non-PyTorch memory, this process has 3.54 GiB "
        "memory in use. Of the allocated memory 3.00 GiB is allocated by PyTorch, and 30.00 MiB is reserved by PyTorch "
        "but unallocated."
    )

    def fail():
        raise torch.cuda.OutOfMemoryError(text)

    assert allocator.shortage_behind(RuntimeError(text)).asked_for == 512 * MIB
    assert "Other processes hold 20.0 GiB of the card's 23.6 GiB" in note_of(fail)


def fail_after(model):
    loss = ENCODER.loss(model, ENCODER.batch(2))
    too_much()
    return loss


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_no_checkpoint_is_run_again(is_reentrant):
    model = with_checkpoints(ENCODER.model(), is_reentrant)
    note_of(fail_after, model)
    assert model.blocks[0].calls == [1]
    ENCODER.loss(model, ENCODER.batch(2)).backward()
    assert model.blocks[0].calls == [1] * 3


def test_no_offloaded_tensor_is_unpacked():
    model, unpacked = ENCODER.model(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: [tensor.detach()], lambda box: unpacked.append(1) or box[0]
    ):
        note_of(fail_after, model)
        assert not unpacked
        ENCODER.loss(model, ENCODER.batch(2)).backward()
    assert unpacked


def test_it_allocates_nothing_on_the_device():
    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    model, counts = ENCODER.model(), []
    with pytest.raises(RuntimeError) as caught, guarded():
        for batch in DataLoader([torch.zeros(4, dtype=torch.long)] * 4, 2):
            ids = batch.cuda().t()
            loss = ENCODER.loss(model, ids)
            counts.append(allocations())
        too_much()
    assert notes.own_notes(caught.value) and loss.requires_grad and allocations() == counts[-1] > counts[0]


def test_it_keeps_nothing_alive():
    def attempt():
        model = ENCODER.model()
        own = empty(MIB)
        alive.extend([weakref.ref(model), weakref.ref(own)])
        try:
            with guarded():
                fail_after(model)
        except RuntimeError as error:
            assert notes.own_notes(error)
        del model, own
        return [reference() for reference in alive]

    alive = []
    gc.set_threshold(10**9)
    assert attempt() == [None, None]


def test_garbage_is_counted_and_not_freed():
    gc.set_threshold(10**9)
    cycle = [empty(256 * MIB)]
    cycle.append(cycle)
    del cycle
    assert rows_of(note_of(too_much))["garbage"] == GIB
    before = torch.cuda.memory_allocated()
    gc.collect()
    assert torch.cuda.memory_allocated() == before - GIB


def test_an_error_that_is_caught_inside_the_block_gains_nothing():
    with torchguard.guard(), pytest.raises(RuntimeError) as caught:
        too_much()
    assert not notes.notes_of(caught.value)


def test_attention_is_not_told_what_it_already_meets():
    query = empty(4, 8, 4096, 64)
    with room_for(GIB), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        note = note_of(lambda: F.scaled_dot_product_attention(query, query, query))
    assert "a score for each query and key" in note and "They need" not in note


def test_checkpointing_is_advised_only_where_it_is_off():
    model = ENCODER.model()
    with room_for(GIB):
        assert "utils.checkpoint" in note_of(ENCODER.loss, model, ENCODER.batch())
        assert "utils.checkpoint" not in note_of(ENCODER.loss, with_checkpoints(model, False), ENCODER.batch(256))


@pytest.mark.parametrize("length", [4, 16, 64])
def test_the_longest_sample_is_named_however_early_the_step_fails(length):
    assert f"longest dataset[{3 * ENCODER.batch_size + 1}]" in note_of(with_one_sample_of, length, ENCODER)
