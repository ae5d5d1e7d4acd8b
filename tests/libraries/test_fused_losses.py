"""trl runs for real. Liger and cut-cross-entropy need Triton, so their real packages run only as far as the launch."""

import inspect
import pickle
import re
import sys
import tempfile

import cut_cross_entropy
import datasets
import numpy
import pytest
import tokenizers
import torch
import transformers
import trl
from liger_kernel.ops import fused_linear_cross_entropy as liger_ops
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from torch.nn import functional
from trl.kernels import ChunkedLogProbFunction, logprob_entropy

import torchguard

from ..programs.rows import CPU, RUNS_EAGERLY, correct_program
from ..support import ended_by, output_of, python, refusal, script, settle

pytestmark = pytest.mark.filterwarnings("ignore")
VOCABULARY = 100


def train_with_trl(folder, label=7, **options):
    torch.manual_seed(0)
    rows = [{"input_ids": ids, "labels": list(ids)} for ids in torch.randint(3, VOCABULARY, (8, 16)).tolist()]
    rows[5]["labels"][9] = label
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes)),
        trl.SFTConfig(str(folder), num_train_epochs=1, per_device_train_batch_size=2, **quiet, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2"),
    )
    return trainer.train().training_loss, trainer.model


@pytest.mark.parametrize("loss_type", ["nll", "dft"])
def test_a_bad_label_in_sft_trainer(loss_type, tmp_path):
    assert train_with_trl(tmp_path, 5000, loss_type=loss_type)[0] > 0  # plain, it trains to the end
    error = ended_by(refusal(train_with_trl, tmp_path, 5000, loss_type=loss_type))
    assert (error.op, error.argument, error.value, error.samples) == ("linear_cross_entropy", "targets", 5000, (5,))
    assert "the logits have 100 classes" in str(error) and "LlamaForCausalLM.lm_head" in str(error)


@correct_program(devices=CPU, may_say=RUNS_EAGERLY)
def test_sft_trainer_is_left_alone(run):
    with tempfile.TemporaryDirectory() as folder:
        return train_with_trl(folder, -100)


class Launched(Exception):
    pass


def launch(*args, **kwargs):
    raise Launched


class Kernel:
    def __getitem__(self, grid):
        return launch


@pytest.fixture
def launches_replaced(monkeypatch):
    monkeypatch.setattr(liger_ops, "fused_linear_cross_entropy_forward", launch)
    monkeypatch.setattr(cut_cross_entropy.cce, "linear_cross_entropy_apply", launch)
    monkeypatch.setattr(cut_cross_entropy.torch_compile, "torch_compile_linear_cross_entropy_apply", launch)
    monkeypatch.setattr(logprob_entropy, "_forward_kernel", Kernel())
    monkeypatch.setattr(sys.modules[ChunkedLogProbFunction.__module__], "_forward_kernel", Kernel())
    monkeypatch.setattr(sys.modules[ChunkedLogProbFunction.__module__], "_forward_tile", launch)


def with_cce(hidden, weight, labels, **options):
    return cut_cross_entropy.linear_cross_entropy(hidden, weight, labels, **options)


def with_liger(hidden, weight, labels, **options):
    return LigerFusedLinearCrossEntropyLoss(**options)(weight, hidden, labels)


def with_trl(hidden, weight, labels):
    return ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, 8)[0]


LOSSES = {
    "trl": with_trl,
    "liger": with_liger,
    "cce": with_cce,
    "cce as a module": lambda *tensors: cut_cross_entropy.LinearCrossEntropy()(*tensors),
    "cce with torch.compile": lambda *tensors: with_cce(*tensors, impl="torch_compile"),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def tensors(*labels, device="cpu"):
    labels = torch.tensor(labels)
    return torch.ones(*labels.shape, 4).to(device), torch.ones(10, 4).to(device), labels.to(device)


def passes(loss, *args, **options):
    with torchguard.guard() as report, pytest.raises(Launched):
        loss(*args, **options)
    return report


@each_loss
def test_the_message_and_hint_are_those_of_cross_entropy(loss, device, launches_replaced):
    for labels in ((0, 1, 10, 11, 12), (0, -1, 2, -1), (0, 255, 255)):
        hidden, weight, labels = tensors(*labels, device=device)
        error = refusal(loss, hidden, weight, labels)
        expected = refusal(functional.cross_entropy, hidden @ weight.t(), labels)
        assert isinstance(error, IndexError) and (error.value, error.position) == (expected.value, expected.position)
        assert str(error).partition("] is")[2].splitlines()[:2] == str(expected).partition("] is")[2].splitlines()[:2]
        hint = re.sub(r"pass ignore_index=-?\d+", "replace it with -100 in the labels", str(expected).splitlines()[-1])
        assert str(error).splitlines()[-1] == hint
    with pytest.raises(torchguard.InvalidInputError, match="is 255"):
        exec(error.reproducer(), {})


@each_loss
def test_good_labels_reach_the_launch(loss, launches_replaced):
    report = passes(loss, *tensors(0, 9, -100))
    assert report.checks["cross_entropy"] == 1 and not report.unchecked


@each_loss
def test_a_weight_of_the_wrong_shape_is_left_to_the_library(loss, launches_replaced):
    hidden, weight, labels = tensors(0, 9)
    with torchguard.guard(), pytest.raises((Launched, AssertionError, RuntimeError)) as caught:
        loss(hidden, weight.t(), labels)
    assert not isinstance(caught.value, torchguard.GuardError)


@pytest.mark.cuda
@pytest.mark.loses_context
@pytest.mark.parametrize("loss", [with_trl, with_liger])
def test_without_a_wait(loss, gpu_values, launches_replaced):
    with pytest.raises(torchguard.KernelError, match=r"linear_cross_entropy: targets?\[1\] is 10"):
        with torchguard.guard(wait=False), pytest.raises(Launched):
            try:
                loss(*tensors(0, 10, device="cuda"))
            finally:
                settle()


@pytest.mark.parametrize("loss", [with_liger, with_cce])
def test_ignore_index(loss, launches_replaced):
    passes(loss, *tensors(0, 77), ignore_index=77)
    assert refusal(loss, *tensors(0, -100), ignore_index=77).value == -100


def test_a_shifted_loss_never_reads_the_first_label(launches_replaced):
    passes(with_cce, *tensors([77, 1, 2], [77, 3, 4]), shift=True)
    assert refusal(with_cce, *tensors([77, 1, 2], [77, 3, 10]), shift=True).position == (1, 2)


def test_options_of_other_integer_types(launches_replaced):
    assert not passes(with_cce, *tensors([55, 77, 2]), shift=1, ignore_index=numpy.int64(77)).unchecked


def test_a_function_that_was_imported_earlier_can_still_be_pickled():
    function = cut_cross_entropy.cce.cce_linear_cross_entropy
    torchguard.enable()
    assert pickle.loads(pickle.dumps(function)) is function


def test_trls_kernel_for_logits(launches_replaced):
    select, logits = logprob_entropy.selective_log_softmax_and_entropy, torch.zeros(2, 3, 10)
    labels = torch.tensor([[0, 1, -100], [2, 10, 3]])
    passes(select, logits, labels, row_mask=(labels >= 0) & (labels < 10))
    error = refusal(select, logits, labels, row_mask=labels >= 0)
    assert str(error).startswith("selective_log_softmax: index[1, 1] is 10, but the logits have 10 classes")
    assert "float32[2, 3, 10]" in str(error)
    assert "ignore_index" not in str(refusal(select, logits, labels.clamp(max=9)))


def test_the_library_is_as_it_was_afterwards():
    function = liger_ops.LigerFusedLinearCrossEntropyFunction
    before, signature = vars(function)["forward"], inspect.signature(function.forward)
    torchguard.enable()
    assert vars(function)["forward"] is not before and inspect.signature(function.forward) == signature
    torchguard.uninstall()
    assert vars(function)["forward"] is before


def test_a_signature_that_is_not_known_runs_unchecked_and_is_counted(monkeypatch):
    def sharded(e, c, targets, ignore_index=-100, shift=False, vocab_parallel_options=None):
        return "ran"

    caller = sys.modules["cut_cross_entropy.linear_cross_entropy"]
    monkeypatch.setattr(caller, "cce_linear_cross_entropy", sharded)
    with torchguard.guard() as report:
        assert [caller.cce_linear_cross_entropy(*tensors(77)) for _ in range(2)] == ["ran"] * 2
    torchguard.uninstall()
    ((reason, count),) = report.unchecked.items()
    assert "cut_cross_entropy.cce.cce_linear_cross_entropy" in reason and count == 2


def test_a_loss_that_has_moved_is_counted(monkeypatch):
    monkeypatch.delattr(liger_ops, "LigerFusedLinearCrossEntropyFunction")
    assert ["did not find" in reason for reason in torchguard.enable().unchecked] == [True]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend, monkeypatch, fresh_compiler):
    def in_plain_torch(hidden, weight, params):
        return (hidden @ weight.t()).logsumexp(1).sum() + params.targets.sum()

    monkeypatch.setattr(cut_cross_entropy.cce, "linear_cross_entropy_apply", in_plain_torch)
    monkeypatch.setattr(cut_cross_entropy.cce, "_build_flat_valids", lambda *_: None)  # which would break the graph
    caller = sys.modules["cut_cross_entropy.linear_cross_entropy"]
    compiled = torch.compile(lambda *args: caller.cce_linear_cross_entropy(*args), backend=backend, fullgraph=True)
    assert refusal(compiled, *tensors(0, 10)).position == (1,)
    with torchguard.guard():
        assert torch.allclose(compiled(*tensors(0, 9)), with_cce(*tensors(0, 9)))


IMPORTS = {
    "trl": "from trl.trainer.utils import _ChunkedLogProbFunction as Loss\n"
    "loss = lambda *t: Loss.apply(*t[:2], None, t[2], 1.0, 8)",
    "liger": "from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as loss",
    "cce": "from cut_cross_entropy import linear_cross_entropy as loss",
}


@pytest.mark.parametrize("library", IMPORTS)
def test_a_library_may_be_what_first_imports_torch(library, tmp_path):
    program = f"{IMPORTS[library]}\nimport torch\nloss(torch.ones(1, 4), torch.ones(10, 4), torch.tensor([10]))"
    stderr = python("-m", "torchguard", "run", script(tmp_path, program)).stderr
    assert "[0] is 10, but the logits have 10 classes" in stderr and "cannot check" not in stderr


def test_the_guard_imports_none_of_them():
    code = """
        import sys, torchguard
        torchguard.enable()
        libraries = {"trl", "liger_kernel", "cut_cross_entropy"}
        before = libraries & set(sys.modules)
        import cut_cross_entropy
        print(before, libraries & set(sys.modules))
    """
    assert output_of(code) == "set() {'cut_cross_entropy'}"
