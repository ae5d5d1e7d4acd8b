"""Subclasses, and tensors that are not dense, real and of the usual precision."""

import collections

import torch
from torch import nn
from torch.nn import functional

from .rows import CPU, correct_program
from .training import Classifier, batch, descend, train


@correct_program(since=(2, 4))
def test_a_subclass_sees_only_the_programs_calls(run):
    calls = collections.Counter()

    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls[function.__name__] += 1
            return super().__torch_function__(function, types, args, kwargs)

    table, ids = run.randn(10, 4).as_subclass(Counting).requires_grad_(), run.ids(10, 3).as_subclass(Counting)
    functional.embedding(ids, table).sum().backward()
    torch.optim.SGD([table], lr=0.1).step()
    return dict(calls), table


LEFT_UNCHECKED = {mode: ["tensor subclasses with a dispatch of their own"] for mode in ("finite_step", "finite_op")}


@correct_program(since=(2, 4), devices=CPU, may_crash=True, may_say=LEFT_UNCHECKED)
def test_a_wrapper_subclass(run):
    from torch.testing._internal.two_tensor import TwoTensor

    table = nn.Parameter(TwoTensor(run.randn(10, 4), run.randn(10, 4)))
    ids = TwoTensor(run.ids(10, 3), run.ids(10, 3))
    descend(run, functional.embedding(ids, table).softmax(1).square().sum(), table)


@correct_program()
def test_a_subclass_of_parameter(run):
    class Tagged(nn.Parameter):
        pass

    table = Tagged(run.randn(10, 4))
    descend(run, table[run.ids(10, 3)].sum(), table)


@correct_program(since=(2, 4), devices=CPU)
def test_strided_nested_tensors(run):
    ids, table = torch.nested.nested_tensor([run.ids(10, 2), run.ids(10, 3)]), run.randn(10, 4)
    rows, layer = functional.embedding(ids, table), run.place(nn.Linear(4, 4))
    descend(run, layer(rows).softmax(-1).to_padded_tensor(0).square().sum(), *layer.parameters())
    return rows


@correct_program(since=(2, 4), devices=CPU)
def test_jagged_tensors(run):
    values, layer = run.leaf(5, 4), run.place(nn.Linear(4, 4))
    rows = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))
    descend(run, layer(rows).relu().values().sum(), values, *layer.parameters())


@correct_program(since=(1, 10), devices=CPU)
def test_a_transformers_fast_path(run):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    with torch.no_grad():
        return encoder(run.randn(2, 3, 8), src_key_padding_mask=torch.arange(3) >= torch.tensor([[2], [3]]))


@correct_program(devices=CPU)
def test_a_sparse_matrix_with_duplicates(run):
    edges, x = torch.tensor([[0, 2, 2], [1, 0, 0]]), run.leaf(3, 4)
    matrix = torch.sparse_coo_tensor(edges, run.randn(3), (3, 3))
    descend(run, torch.sparse.mm(matrix, x).sum(), x)
    return matrix, matrix.is_coalesced(), matrix.index_select(0, run.ids(3, 2))


@correct_program(devices=CPU)
def test_a_sparse_gradient_stays_uncoalesced(run):
    table = run.leaf(3, 4)
    descend(run, functional.embedding(run.ids(3, 6), table, sparse=True).sum(), table)
    return table.grad.is_coalesced()


@correct_program(since=(2, 4), devices=CPU)
def test_a_compressed_sparse_parameter(run):
    matrix = torch.sparse_csr_tensor([0, 1, 3], [1, 0, 1], run.randn(3), (2, 2), requires_grad=True)
    descend(run, torch.sparse.mm(matrix, run.randn(2, 2)).sum(), matrix)


@correct_program(since=(1, 10), devices=CPU)
def test_complex_parameters(run):
    matrix = torch.view_as_complex(run.randn(3, 3, 2)).clone().requires_grad_()
    spectrum = torch.fft.fft(torch.linalg.inv(matrix.conj())[run.ids(3, 2)])
    descend(run, (spectrum.abs() + matrix.conj().imag[0]).sum(), matrix)


@correct_program(since=(1, 10), devices=CPU)
def test_quantized_tensors(run):
    table = torch.quantize_per_tensor(run.randn(10, 4), 0.1, 0, torch.qint8)
    return table.index_select(0, run.ids(10, 3)), table.dequantize()


@correct_program(since=(1, 10), devices=CPU)
def test_a_dynamically_quantized_model(run):
    return torch.quantization.quantize_dynamic(Classifier(), {nn.Linear})(batch(run)[0])


@correct_program(devices=CPU)
def test_mkldnn_tensors(run):
    return functional.avg_pool2d(run.randn(1, 2, 4, 4).to_mkldnn(), 2, 2).to_dense()


@correct_program(since=(2, 4), devices=CPU, cases={"float16": torch.float16, "bfloat16": torch.bfloat16})
def test_a_model_in_half_precision(run, dtype):
    return train(run, run.place(Classifier().to(dtype)))


@correct_program(since=(2, 4))
def test_float8_weights(run):
    weights, scale = run.randn(10, 4).to(torch.float8_e4m3fn), run.leaf(4)
    descend(run, (weights.float()[run.ids(10, 3)] * scale).sum(), scale)
    return weights


@correct_program()
def test_empty_tensors(run):
    table, nothing = run.leaf(10, 4), run.leaf(0, 4)
    descend(run, functional.embedding(run.ids(10, 0), table).sum() + nothing.sum(), table, nothing)


@correct_program()
def test_expanded_and_overlapping_views(run):
    x, ids = run.leaf(6), run.ids(3, 1, 2)
    windows = x.unfold(0, 3, 1)
    descend(run, run.record(windows.gather(1, ids.expand(4, 2))).sum() + x.expand(3, 6)[ids.t()].sum(), x)


@correct_program(since=(2, 4))
def test_a_storage_that_is_freed_and_filled_again(run):
    """FSDP does this to its parameters."""
    weight, values = run.leaf(4), run.randn(4)
    loss = (weight * values).sum()
    saved = values.clone()
    values.untyped_storage().resize_(0)
    run.record([values.view(2, 2).shape, torch.zeros_like(values)])
    values.untyped_storage().resize_(16)
    values.data.copy_(saved)
    descend(run, loss, weight)
