"""The real kernels of trl, Liger and cut-cross-entropy, on the CPU through Triton's interpreter."""

import inspect
import pickle
import re
import sys
import tempfile
from types import SimpleNamespace

import cut_cross_entropy
import datasets
import numpy
import pytest
import tokenizers
import torch
import transformers
import trl
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from liger_kernel.ops import fused_linear_cross_entropy as liger_ops
from liger_kernel.ops.grpo_loss import fused_selective_log_softmax
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from liger_kernel.transformers.experimental.embedding import LigerEmbedding
from liger_kernel.transformers.grpo_loss import triton_grpo_loss
from torch.nn import functional
from triton import language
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


def test_a_negative_label_in_sft_trainer_without_triton(tmp_path):
    assert train_with_trl(tmp_path, -1)[0] == train_with_trl(tmp_path, 0)[0]  # plain, it trains on token 0
    error = ended_by(refusal(train_with_trl, tmp_path, -1))
    assert (error.value, error.samples) == (-1, (5,))


@pytest.fixture
def interpreted(monkeypatch):
    """The interpreter has no libdevice."""
    functions = SimpleNamespace(log1p=lambda x: language.log(1 + x), expm1=lambda x: language.exp(x) - 1)
    trls = sys.modules[ChunkedLogProbFunction.__module__]
    monkeypatch.setattr(sys.modules["cut_cross_entropy.tl_utils"], "tl_libdevice", functions)
    monkeypatch.setattr(trls, "libdevice", functions)
    monkeypatch.setattr(trls, "_use_triton", lambda _: True)


def with_cce(hidden, weight, labels, **options):
    return cut_cross_entropy.linear_cross_entropy(hidden, weight, labels, **options)


def with_liger(hidden, weight, labels, **options):
    return LigerFusedLinearCrossEntropyLoss(**options)(weight, hidden, labels)


def with_trl(hidden, weight, labels):
    return -ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, 8)[0][labels != -100].mean()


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
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(*rows, 16, generator=generator) for rows in (labels.shape, [10]))
    return hidden.to(device), weight.to(device), labels.to(device)


def passes(loss, *args, **options):
    """The report, once the guarded result is seen to be the plain one."""
    with torchguard.guard() as report:
        result = loss(*args, **options)
    assert result.equal(loss(*args, **options))
    return report


@each_loss
def test_the_message_and_hint_are_those_of_cross_entropy(loss, device, interpreted):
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
def test_good_labels_give_torchs_loss(loss, interpreted):
    hidden, weight, labels = tensors(0, 9, -100)
    report = passes(loss, hidden, weight, labels)
    assert report.checks["cross_entropy"] and not report.unchecked
    assert loss(hidden, weight, labels).allclose(functional.cross_entropy(hidden @ weight.t(), labels), atol=0.02)


@pytest.mark.parametrize("loss", [with_trl, with_liger])
def test_unguarded_a_bad_label_gives_a_number(loss, interpreted):
    assert loss(*tensors(10, 0)).isfinite()


@each_loss
def test_a_weight_of_the_wrong_shape_is_left_to_the_library(loss, interpreted):
    hidden, weight, labels = tensors(0, 9)
    with torchguard.guard(), pytest.raises((AssertionError, RuntimeError)) as caught:
        loss(hidden, weight.t(), labels)
    assert not isinstance(caught.value, torchguard.GuardError)


@pytest.mark.cuda
@pytest.mark.loses_context
@pytest.mark.parametrize("loss", [with_trl, with_liger])
def test_without_a_wait(loss, gpu_values, interpreted):
    with pytest.raises(torchguard.KernelError, match=r"linear_cross_entropy: targets?\[0\] is 10"):
        with torchguard.guard(wait=False):
            try:
                loss(*tensors(10, 0, device="cuda"))
            finally:
                settle()


@pytest.mark.parametrize("loss", [with_liger, with_cce])
def test_ignore_index(loss, interpreted):
    passes(loss, *tensors(0, 77), ignore_index=77)
    assert refusal(loss, *tensors(0, -100), ignore_index=77).value == -100


def test_a_shifted_loss_never_reads_the_first_label(interpreted):
    passes(with_cce, *tensors([77, 1, 2], [77, 3, 4]), shift=True)
    assert refusal(with_cce, *tensors([77, 1, 2], [77, 3, 10]), shift=True).position == (1, 2)


def test_options_of_other_integer_types(interpreted):
    assert not passes(with_cce, *tensors([55, 77, 2]), shift=1, ignore_index=numpy.int64(77)).unchecked


def test_a_function_that_was_imported_earlier_can_still_be_pickled():
    function = cut_cross_entropy.cce.cce_linear_cross_entropy
    torchguard.enable()
    assert pickle.loads(pickle.dumps(function)) is function


def test_trls_kernel_for_logits(interpreted):
    select, logits = logprob_entropy.selective_log_softmax_and_entropy, torch.zeros(2, 3, 10)
    labels = torch.tensor([[0, 1, -100], [2, 10, 3]])
    passes(
        lambda *args, **options: torch.stack(select(*args, **options)),
        logits,
        labels,
        row_mask=(labels >= 0) & (labels < 10),
    )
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
    def sharded(e, c, targets, ignore_index=-100, shift=False, class_offset=None):
        return "ran"

    caller = sys.modules["cut_cross_entropy.linear_cross_entropy"]
    monkeypatch.setattr(caller, "cce_linear_cross_entropy", sharded)
    with torchguard.guard() as report:
        assert [caller.cce_linear_cross_entropy(*tensors(77)) for _ in range(2)] == ["ran"] * 2
    torchguard.uninstall()
    ((reason, count),) = report.unchecked.items()
    assert "cut_cross_entropy.cce.cce_linear_cross_entropy" in reason and count == 2


def test_the_cut_cross_entropy_that_its_authors_ship(monkeypatch):
    """It is on no package index, so only its signature is here."""

    def shipped(
        e,
        c,
        targets,
        bias=None,
        ignore_index=-100,
        softcap=None,
        reduction="mean",
        shift=0,
        return_lse=False,
        filter_eps="auto",
        accum_e_fp32=False,
        accum_c_fp32=False,
        filter_e_grad=True,
        filter_c_grad=True,
        vocab_parallel_options=None,
    ):
        return torch.ones(())

    caller = sys.modules["cut_cross_entropy.linear_cross_entropy"]
    monkeypatch.setattr(caller, "cce_linear_cross_entropy", shipped)

    def loss(*labels, **options):
        return caller.cce_linear_cross_entropy(*tensors(*labels), **options)

    assert not passes(loss, 77, 77, 1, shift=2).unchecked
    assert refusal(loss, 77, 77, 1, shift=True).position == (1,)
    assert ["split over ranks" in why for why in passes(loss, 77, vocab_parallel_options=object()).unchecked] == [True]
    torchguard.uninstall()


def test_flash_attns_loss(tmp_path):
    """It cannot be installed without nvcc, so only its signature is here."""
    folder = tmp_path / "flash_attn" / "ops" / "triton"
    folder.mkdir(parents=True)
    (folder / "cross_entropy.py").write_text(
        "class CrossEntropyLoss:\n"
        "    @staticmethod\n"
        "    def forward(ctx, logits, labels, precomputed_lse=None, smoothing=0.0, logit_scale=1.0,\n"
        "                lse_square_scale=0.0, ignore_index=-100, inplace_backward=False, process_group=None): ...\n"
    )
    program = """
        import torch, torchguard
        from flash_attn.ops.triton.cross_entropy import CrossEntropyLoss as Loss
        report, logits = torchguard.enable(), torch.zeros(2, 10)
        Loss.forward(None, logits, torch.tensor([9, -100]))
        Loss.forward(None, logits, torch.tensor([9, 15]), process_group=object())
        print(report.checks, sum(report.unchecked.values()))
        Loss.forward(None, logits, torch.tensor([9, 15]))
    """
    finished = python(script(tmp_path, program))
    assert finished.stdout == "{'cross_entropy': 1} 1\n" and "labels[1] is 15" in finished.stderr


def log_probabilities(ids, mask):
    return fused_selective_log_softmax(
        torch.arange(80.0).view(2, 4, 10).sin(), torch.cat([ids * 0 + 77, ids], 1), 1.0, mask.repeat(1, 2)
    )


def grpo_on_logits(ids, mask):
    logits = torch.arange(80.0).view(2, 4, 10).sin()
    return triton_grpo_loss(logits, None, None, ids, torch.ones(2), mask, beta=0.0, inplace=False, reduce=True)[0]


def fused_linear_grpo(ids, mask):
    hidden, weight, _ = tensors(*ids.tolist())
    loss = LigerFusedLinearGRPOLoss(beta=0.0, compiled=False, use_ref_model=False)
    return loss(hidden.requires_grad_(), weight.requires_grad_(), ids, mask, torch.ones(2))[0]


@pytest.mark.parametrize("loss", [log_probabilities, grpo_on_logits, fused_linear_grpo])
def test_ligers_grpo(loss):
    ids = torch.tensor([[0, 10, 9], [1, 2, 3]])
    assert loss(ids, torch.ones_like(ids)).isfinite().all()  # plain, it gives a number
    report = passes(loss, ids, (ids < 10).long())
    assert report.checks["cross_entropy"] and not report.unchecked
    assert refusal(loss, ids, torch.ones_like(ids)).position == (0, 1)


def test_ligers_embedding():
    table = LigerEmbedding(10, 16)
    assert passes(table, torch.tensor([0, 9])).checks["embedding"] == 1
    assert "indices[1] is 10, but the embedding has 10 rows" in str(refusal(table, torch.tensor([0, 10])))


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
