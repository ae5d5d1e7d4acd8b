"""Programs that run out of memory, each for one cause and on any model. With `mended`, each follows the advice."""

import contextlib
import gc
import os
import re
import sys
from typing import Callable, NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import torchguard
from torchguard.messages import notes

from ..support import ON_STAND_IN, ended_by

MIB, GIB = 1 << 20, 1 << 30
_WORKSPACES = 16 * MIB  # of cuBLAS, on two threads
UNITS = {"MiB": MIB, "GiB": GIB}

# The words by which a note names each cause.
CAUSES = {
    "batch": "The batch is too large|One sample is too large",
    "long sample": "Split such samples",
    "graphs": "holds the graphs of",
    "results": "similar items|Each cat makes",
    "evaluation": "but gradients are on",
    "untrained": "that no optimizer has",
    "idle": "the failing call does not use",
    "pools": "The private pools",
    "optimizer": "The step of ",
    "never fits": "can never fit|is being built on the GPU",
    "no room": "leaves little for a batch|does not fit beside",
    "garbage": r"gc.collect\(\) would free",
    "traceback": "The traceback of an earlier",
    "huge request": "One request is",
    "load": "map_location",
    "fragmentation": "The memory is fragmented",
    "another process": "another process|Other processes",
    "one tensor": "if this step does not need it",
    "cache": "a library cannot use",
}


class Workload(NamedTuple):
    make_model: Callable
    make_sample: Callable  # of a length, as a multiple of the usual one
    output: Callable  # of the model and a batch
    batch_size: int  # at which the activations take several times as much as the weights
    pad: Callable = torch.utils.data.dataloader.default_collate

    def model(self, device="cuda"):
        with torch.device("meta"):
            model = self.make_model()
        model.to_empty(device=device)
        getattr(model, "tie_weights", lambda: None)()
        return model

    def batch(self, size=None):
        sample = self.make_sample(1)
        return torch.zeros(size or self.batch_size, *sample.shape, dtype=sample.dtype, device="cuda")

    def loss(self, model, batch):
        return self.output(model, batch).float().mean()


def peak_of(run):
    """Above what is allocated already."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def weights_of(model):
    return sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())


@contextlib.contextmanager
def room_for(size):
    """A card with that many bytes beside what is in use."""
    gc.collect()
    torch.cuda.empty_cache()
    total = max(torch.cuda.memory_reserved(), torch.cuda.memory_allocated() + int(size))
    if ON_STAND_IN:
        with mock.patch.dict(os.environ, DRYGPU_MEMORY_MIB=str(total // MIB)):
            yield
        return
    torch.cuda.set_per_process_memory_fraction(total / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def guarded():
    return torchguard.guard(wait=False)  # the stand-in computes no values here, so a check would read stale bytes


def note_of(run, *arguments):
    with pytest.raises(Exception, match=r"out of memory|CUBLAS_STATUS") as caught, guarded():
        run(*arguments)
    note, *of_loading = notes.own_notes(ended_by(caught.value))
    del caught
    return "\n".join([note, *of_loading])


def causes_in(note):
    return {name for name, words in CAUSES.items() if re.search(words, note)}


def rows_of(note):
    rows = re.findall(r"^  (\S.{12}) +([\d.,]+) ([MG]iB)", note, re.MULTILINE)
    return {label.strip(): float(size.replace(",", "")) * UNITS[unit] for label, size, unit in rows}


def share_accounted_for(note):
    rows = rows_of(note)
    allocated = sum(size for label, size in rows.items() if label not in ("asked for", "cache", "free", "not torch's"))
    return 1 - max(0, rows.get("unknown", 0) - _WORKSPACES) / allocated


SCENES = {}


def scene(cause, *expected):
    """`expected` are patterns that the note has to hold."""

    def register(function):
        SCENES[function.__name__] = (function, cause, expected)
        return function

    return register


def check(name, work, folder):
    function, cause, expected = SCENES[name]
    note = note_of(function, work, folder, False)
    assert causes_in(note) == set(cause.split(" and ")), note
    assert all(re.search(pattern, note) for pattern in expected), note
    assert "expandable_segments will not help" in note, note
    assert share_accounted_for(note) >= 0.95, note
    gc.collect()
    with guarded():
        function(work, folder, True)


def size_of_a_step(work, model):
    size = peak_of(lambda: work.loss(model, work.batch()).backward())
    model.zero_grad()
    return size


def size_of_a_graph(work, model):
    before = torch.cuda.memory_allocated()
    loss = work.loss(model, work.batch())
    return torch.cuda.memory_allocated() - before - loss.numel()


@scene("batch", r"activations .* in \S+ \(", "accumulate", "checkpoint")
def a_large_batch(work, folder, mended):
    model = work.model()
    optimizer, pieces = torch.optim.SGD(model.parameters(), 0.1), 4 if mended else 1
    with room_for(2 * size_of_a_step(work, model)):
        for _ in range(pieces):
            work.loss(model, work.batch(4 * work.batch_size // pieces)).backward()
        optimizer.step()


@scene("batch", "in the backward pass")
def a_batch_that_fits_only_the_forward_pass(work, folder, mended):
    model = work.model()
    loss = work.loss(model, work.batch(1 if mended else None))
    with room_for(size_of_a_step(work, model) / 2 if mended else 0):
        loss.backward()


@scene("batch", r"\A(?![\s\S]*no_grad)")
def training_in_eval_mode(work, folder, mended):
    model = work.model().eval()
    with room_for(2 * size_of_a_step(work, model)):
        for size in [work.batch_size, work.batch_size if mended else 4 * work.batch_size]:
            loss = work.loss(model, work.batch(size))
            loss.backward()


def with_one_sample_of(length, work):
    model, size = work.model(), work.batch_size
    samples = [work.make_sample(1)] * (4 * size)
    samples[3 * size + 1] = work.make_sample(length)
    loader = DataLoader(samples, size, collate_fn=work.pad)
    with room_for(2 * size_of_a_step(work, model)):
        for batch in loader:
            work.loss(model, batch.cuda()).backward()


@scene("long sample", r"longest dataset\[\d+\], in the list")
def one_long_sample(work, folder, mended):
    with_one_sample_of(1 if mended else 4, work)


@scene("graphs", r"`total` holds the graphs of [45] forward passes")
def a_sum_of_losses(work, folder, mended):
    model, total = work.model().eval(), 0
    with room_for(4.7 * size_of_a_graph(work, model) + size_of_a_step(work, model) / 4):
        for _ in range(8):
            loss = work.loss(model, work.batch())
            total += loss.item() if mended else loss


class Meter:
    def __init__(self):
        self.history = []


@scene("graphs", r"`meter.history` holds the graphs of [45] forward passes")
def a_list_of_losses(work, folder, mended):
    model, meter = work.model(), Meter()
    with room_for(4.7 * size_of_a_graph(work, model) + size_of_a_step(work, model) / 4):
        for step in range(8):
            loss = work.loss(model, work.batch())
            meter.history.append({"step": step, "loss": loss.detach() if mended else loss})


@scene("results", r"`outputs` holds .* in \d+ similar items")
def a_list_of_outputs(work, folder, mended):
    model, outputs = work.model().eval(), []
    with torch.no_grad():
        step = peak_of(lambda: work.output(model, work.batch()))
        with room_for(6 * step + weights_of(model)):
            for _ in range(16):
                output = work.output(model, work.batch())
                features = output.new_empty(step // output.element_size() // 2 + weights_of(model) // 16)
                outputs.append(features[:1].cpu() if mended else features)


@scene("results", r"`outputs` holds .* in \d+ similar items")
def outputs_that_are_kept_after_their_backward_pass(work, folder, mended):
    model, outputs = work.model(), []
    step = size_of_a_step(work, model)
    with room_for(3 * step):
        for _ in range(16):
            loss = work.loss(model, work.batch())
            features = loss.expand(step // 16).clone()
            loss.backward()
            outputs.append(features[:1].detach().cpu() if mended else features)


@scene("batch and evaluation", r"is in eval mode.* use torch.no_grad")
def evaluation_with_gradients(work, folder, mended):
    model = work.model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with room_for(2 * size_of_a_step(work, model)):
        for _ in range(2):
            work.loss(model.train(), work.batch()).backward()
            optimizer.step()
            model.eval()
            for _ in range(2):
                with torch.set_grad_enabled(not mended):
                    work.output(model, work.batch(3 * work.batch_size))


@scene("optimizer", "in the step of AdamW", "foreach=False")
def foreach_temporaries(work, folder, mended):
    model = work.model()
    optimizer = torch.optim.AdamW(model.parameters(), **{"fused": True} if mended else {})
    work.loss(model, work.batch(2)).backward()
    with room_for(2.4 * weights_of(model)):
        optimizer.step()


@scene("never fits", "With AdamW", "SGD")
def too_much_state(work, folder, mended):
    model = work.model()
    optimizer = (torch.optim.SGD if mended else torch.optim.AdamW)(model.parameters(), 0.1)
    work.loss(model, work.batch(2)).backward()
    with room_for(weights_of(model) / 2):
        optimizer.step()


@scene("never fits", "its weights take", "narrower dtype")
def too_many_weights(work, folder, mended):
    model = work.model("cpu")
    torch._C._cuda_clearCublasWorkspaces()  # each may pin a large segment
    torch.cuda.empty_cache()
    with room_for(0.8 * weights_of(model)):
        (model.half() if mended else model).cuda()


@scene("garbage", r"garbage +\d")
def results_in_cycles(work, folder, mended):
    model = work.model()
    with room_for(3.5 * size_of_a_graph(work, model) + size_of_a_step(work, model) / 4), rare_collections():
        for _ in range(6):
            result = {"loss": work.loss(model, work.batch())}
            result["itself"] = result
            del result
            if mended:
                gc.collect()


@contextlib.contextmanager
def rare_collections():
    """It stays so until the next test, since the note is written after this block has been left."""
    gc.set_threshold(10**9)
    yield


def fail_after_a_forward_pass(work, model):
    loss = work.loss(model, work.batch())
    raise KeyError(loss.shape)


@scene("traceback", "earlier KeyError", "1 / 0")
def a_notebooks_last_error(work, folder, mended):
    model = work.model()
    with room_for(size_of_a_step(work, model) + size_of_a_graph(work, model) / 2):
        for cell in (lambda: fail_after_a_forward_pass(work, model), lambda: 1 / 0 if mended else None):
            try:
                cell()
            except Exception as error:
                sys.last_value = error
        work.loss(model, work.batch()).backward()


@scene("traceback", "after the `except` block")
def a_retry_inside_the_handler(work, folder, mended):
    model = work.model()
    with room_for(2 * size_of_a_step(work, model)):
        try:
            work.loss(model, work.batch(4 * work.batch_size))
        except RuntimeError:
            if not mended:
                work.loss(model, work.batch()).backward()
        work.loss(model, work.batch()).backward()


@scene("huge request", r"float32\[8192, 512\]", "broadcast")
def a_broadcast(work, folder, mended):
    model = work.model()
    with room_for(2 * size_of_a_step(work, model)):
        features = work.loss(model, work.batch()).expand(8192, 512).contiguous()
        torch.cdist(features, features[:64]) if mended else features[:, None] - features[None]


@scene("load")
def loading_onto_the_gpu(work, folder, mended):
    model = work.model()
    torch.save(model.state_dict(), folder / "weights.pt")
    with room_for(weights_of(model) / 2):
        model.load_state_dict(torch.load(folder / "weights.pt", "cpu" if mended else None, weights_only=True))


@scene("load", "`checkpoint` holds")
def a_checkpoint_that_stays_on_the_gpu(work, folder, mended):
    model = work.model()
    torch.save({"model": model.state_dict(), "step": 3}, folder / "weights.pt")
    step = peak_of(lambda: work.loss(model, work.batch(2)).backward())
    model.zero_grad()
    with room_for(step + weights_of(model) / 2):
        checkpoint = torch.load(folder / "weights.pt", "cpu" if mended else None, weights_only=True)
        model.load_state_dict(checkpoint["model"])
        work.loss(model, work.batch(2)).backward()


@scene("another process", "nvidia-smi")
def a_shared_card(work, folder, mended):
    if not ON_STAND_IN:
        pytest.skip("needs the stand-in to play the other process")
    from ..drygpu import controls

    model = work.model()
    step = size_of_a_step(work, model)
    with room_for(3 * step), controls.occupied(MIB if mended else int(2.5 * step)):
        work.loss(model, work.batch()).backward()
