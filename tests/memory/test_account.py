"""How much of the memory is accounted for, in each phase of a step and under each way of training."""

import pytest
import torch
from torch import nn

from ..support import output_of, since
from .scenes import GIB, causes_in, note_of, room_for, rows_of, share_accounted_for, weights_of
from .workloads import WORKLOADS, with_checkpoints

pytestmark = [pytest.mark.cuda, since(2, 4), pytest.mark.filterwarnings("ignore")]

ENCODER = WORKLOADS["encoder"]
PHASES = pytest.mark.parametrize("phase", ["forward", "backward", "step"])


def frozen_but_the_embedding(model):
    model.requires_grad_(False).embed.requires_grad_(True)
    return model


def under_autocast(model):
    model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    return model


def with_compiled_blocks(model):
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return model


def with_ddp(model):
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    wrapper = nn.parallel.DistributedDataParallel(model)
    wrapper.register_comm_hook(None, noop_hook)  # pretended ranks return no result
    return wrapper


def with_fsdp(model):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([nn.TransformerEncoderLayer]))


def with_fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.blocks, model):
        fully_shard(part)
    return model


def checked_note(set_up, phase):
    model = ENCODER.model()
    weights, model = weights_of(model), set_up(model)
    optimizer = torch.optim.AdamW(model.parameters())
    loss = ENCODER.loss(model, ENCODER.batch())
    if phase != "backward":
        loss.backward()
    runs = {"forward": lambda: ENCODER.loss(model, ENCODER.batch(1024)), "backward": loss.backward}
    with room_for(6 * GIB if phase == "forward" else 0):
        note = note_of(runs.get(phase, optimizer.step))
    least = 0.7 if set_up is with_ddp else 0.95  # no Python object stands for its buckets
    assert share_accounted_for(note) >= least and rows_of(note)["parameters"] <= 1.1 * weights, note
    assert not causes_in(note) & {"graphs", "results", "untrained", "idle", "garbage", "traceback", "load"}, note
    return note


SET_UPS = {
    "plain": lambda model: model,
    "checkpoints": lambda model: with_checkpoints(model, False),
    "reentrant checkpoints": lambda model: with_checkpoints(model, True),
    "frozen": frozen_but_the_embedding,
    "autocast": under_autocast,
    "compiled": with_compiled_blocks,
}


@PHASES
@pytest.mark.parametrize("set_up", SET_UPS)
def test_in_one_process(set_up, phase, empty_card, fresh_compiler):
    note = checked_note(SET_UPS[set_up], phase)
    assert phase != "backward" or "checkpoints" in set_up or "most in blocks.*" in note


@pytest.mark.slow
@PHASES
@pytest.mark.parametrize("set_up", ["ddp", "fsdp", pytest.param("fsdp2", marks=since(2, 6))])
def test_on_one_of_two_ranks(set_up, phase):
    """In a process of its own, because FSDP never frees the graph of a step that has failed."""
    note = output_of(f"""
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from torch import distributed
        from {__name__} import checked_note, with_{set_up}
        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        print(checked_note(with_{set_up}, "{phase}"))
    """)
    assert "This is rank 0 of 2" in note and (phase != "backward" or "most in blocks.*" in note)
