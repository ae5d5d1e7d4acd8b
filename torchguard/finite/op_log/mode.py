"""`finite="op"`: the dispatch mode that puts each op in the op log."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ...runtime import call_sites, device, internals, stack
from ...runtime.call_sites import CallSite
from ...runtime.calls import Args, Options, current_policy
from ...runtime.tensors import tensors_in
from ...state.policy import FiniteLevel
from .. import ops
from . import BY_HAND, MEASURED, Extremes, LoggedInput, OpCall, OpLog, extremes_of, info_of, storage_of
from .plans import Plan, Treatment, plan_for

_PLAIN_ARGUMENTS = {int, float, bool}
_DECOMPOSITIONS = ("eig", "eigh", "svd")


class _Inputs(NamedTuple):
    """As they were before the op ran."""

    arguments: list[Any]
    operands: list[LoggedInput]
    has_hidden_operand: bool
    were_bad: Tensor | None  # for an op with a domain: where any of them was NaN or inf


class Mode(internals.modes.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, onto: OpLog) -> None:
        super().__init__()
        self._op_log, self._recorder = onto, OpLogger(onto)

    @internals.dynamo.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, plan, recorder = kwargs or {}, plan_for(op), self._recorder
        has_company = internals.modes.dispatch_mode_count() > 0  # this mode is off the stack while it runs
        if has_company and internals.modes.is_tracing():
            return op(*args, **kwargs)
        if plan.treatment is Treatment.VIEW:
            if args and type(args[0]) is torch.nn.Parameter:
                out_of_sight(has_company, _tag_as_parameter, args[0])
            return op(*args, **kwargs)
        if plan.reduces is not None and internals.autograd.is_in_backward() and is_logging():
            out_of_sight(has_company, recorder.read_sent, args[plan.reduces])
        if plan.treatment is Treatment.WRITES_UNSEEN or not is_logging() or _is_an_optimizers():
            if plan.written or plan.treatment is Treatment.WRITES_UNSEEN:
                self._op_log.doubt()
            return op(*args, **kwargs)
        if types and not has_company and all(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper such as DTensor then calls the op again, on plain tensors
        if plan.treatment is Treatment.LOG:
            inputs = out_of_sight(has_company, recorder.read, plan, args, kwargs)
            result = op(*args, **kwargs)
            if inputs is not None:
                out_of_sight(has_company, recorder.write, plan, args, kwargs, inputs, result)
        elif plan.treatment is Treatment.EACH_IN_TURN:
            each = out_of_sight(has_company, recorder.read_each, plan, args)
            result = op(*args, **kwargs)
            out_of_sight(has_company, recorder.write_each, plan, each or (), result)
        else:
            result = op(*args, **kwargs)
            out_of_sight(has_company, recorder.write_if_new, plan, args, result)
        return result


class OpLogger:
    def __init__(self, onto: OpLog) -> None:
        self._op_log = onto

    def read(self, plan: Plan, args: Args, kwargs: Options) -> _Inputs:
        operands: list[LoggedInput] = []
        hidden: list[Tensor] = []
        read = args if plan.reads_first else (None, *args[1:])
        arguments = self._described(read, operands, hidden)
        if kwargs:
            outputs = [name for _, name in plan.written]
            self._described([value for name, value in kwargs.items() if name not in outputs], operands, hidden)
        were_bad = _bad_elements(args) if _may_leave_its_domain(plan, args) and not hidden else None
        return _Inputs(arguments, operands, bool(hidden), were_bad)

    def _described(self, values: Sequence[Any], operands: list[LoggedInput], hidden: list[Tensor]) -> list[Any]:
        described = []
        for value in values:
            kind, description = type(value), None
            if kind in _PLAIN_ARGUMENTS:
                description = value
            elif kind is list or kind is tuple:
                description = self._described(value, operands, hidden)
            elif issubclass(kind, Tensor):
                storage = storage_of(value)
                if storage is not None:
                    description = self._op_log.operand(value, storage)
                    operands.append(description)
                if _hides_values(value, storage):
                    hidden.append(value)
            described.append(description)
        return described

    def write(self, plan: Plan, args: Args, kwargs: Options, inputs: _Inputs, result: Any) -> None:
        outputs = [result] if type(result) is Tensor else list(tensors_in(result))
        for position, name in plan.written:
            written = tensors_in(args[position] if position < len(args) else kwargs.get(name))
            outputs += [tensor for tensor in written if all(tensor is not output for output in outputs)]
        if plan.family in _DECOMPOSITIONS and any(tensor.is_complex() for tensor in outputs):
            self._op_log.has_seen_a_decomposition = True
        call, known = None, self._extremes_of_a_clone(inputs) if plan.family == "clone" else None
        for tensor in outputs:
            if (storage := storage_of(tensor)) is not None:
                call = call or self._call(plan, args, inputs, tensor)
                extremes = self._op_log.add_result(tensor, storage, call, known)
                known = extremes if plan.has_statistics else None

    def _extremes_of_a_clone(self, inputs: _Inputs) -> Extremes | None:
        original = self._op_log.entry(inputs.operands[0].number) if inputs.operands else None
        return original and original.extremes

    def read_sent(self, gradients: Any) -> None:
        for tensor in tensors_in(gradients):
            if (storage := storage_of(tensor)) is not None:
                self._op_log.remember_sent(self._op_log.operand(tensor, storage))

    def read_each(self, plan: Plan, args: Args) -> list[tuple[Args, _Inputs]]:
        calls = (tuple(arg[at] if type(arg) in (list, tuple) else arg for arg in args) for at in range(len(args[0])))
        return [(call, self.read(plan, call, {})) for call in calls]

    def write_each(self, plan: Plan, each: Sequence[tuple[Args, _Inputs]], results: Any) -> None:
        for at, (call, inputs) in enumerate(each):
            self.write(plan, call, {}, inputs, results[at] if results else None)

    def write_if_new(self, plan: Plan, args: Args, result: Any) -> None:
        """For uninitialised memory, and for an op that usually gives a view."""
        storage = storage_of(result)
        if plan.treatment is Treatment.UNINITIALISED:
            if storage is not None and result.dtype in MEASURED:
                call = OpCall(plan, (), (), False, *self._whence())
                self._op_log.add_result(result, storage, call)
        elif storage is not None and storage is not storage_of(args[0]):
            self.write(plan, args, {}, self.read(plan, args[:1], {}), result)
        elif type(args[0]) is torch.nn.Parameter:
            _tag_as_parameter(args[0])

    def _call(self, plan: Plan, args: Args, inputs: _Inputs, result: Tensor) -> OpCall:
        call = OpCall(plan, inputs.arguments, inputs.operands, inputs.has_hidden_operand, *self._whence())
        if inputs.were_bad is not None and result.dtype in MEASURED:
            return call._replace(of_own_making=extremes_of(result.masked_fill(inputs.were_bad, 0)))
        if plan.family in ops.LAYERS and plan.is_torchs and torch.is_grad_enabled():
            return call._replace(is_trained=_is_trained(plan.family, args))
        if plan.family == "where" and result.dtype in MEASURED:
            return call._replace(of_branches=_of_branches(args, result))
        return call

    def _whence(self) -> tuple[CallSite | None, str | None]:
        """The call site of the forward call, and the backward formula if one is running."""
        if _is_in_a_formula() and (running := internals.autograd.running_formula()) is not None:
            if stack.is_in_the_programs_backward_code():
                return call_sites.capture(), BY_HAND
            return self._op_log.call_site_of(running.sequence_number), running.name
        called_from = call_sites.capture()
        self._op_log.remember_call_site(internals.autograd.next_sequence_number() - 1, called_from)
        return called_from, None


def _hides_values(tensor: Tensor, storage: Any) -> bool:
    if storage is not None and tensor.dtype in MEASURED:
        return False
    may_be_bad = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return may_be_bad and (type(tensor) is not Tensor or tensor.is_nested or tensor.numel() > 0)


def _is_trained(layer: str, args: Args) -> bool:
    has_bias_first = layer in ("addmm", "baddbmm", "addmv")
    factors = args if layer in ops.NORMS else args[2:3] if has_bias_first else args[1:2]
    return any(tensor.requires_grad for tensor in tensors_in(factors))


def _may_leave_its_domain(plan: Plan, args: Args) -> bool:
    if plan.family not in ops.WITH_A_DOMAIN or not plan.is_torchs:
        return False
    number = args[1] if len(args) > 1 and type(args[1]) in _PLAIN_ARGUMENTS else 0
    is_safe = (plan.family == "div" and number != 0) or (plan.family == "pow" and number > 0 and number % 1 == 0)
    return not is_safe


def _bad_elements(args: Args) -> Tensor | None:
    """A NaN hides the other extremes, so the op's results are also measured without those that it was handed."""
    marks = [(tensor * 0).isnan() for tensor in tensors_in(args) if tensor.dtype in MEASURED]
    return functools.reduce(torch.logical_or, marks) if marks and len({mark.device for mark in marks}) == 1 else None


def _of_branches(args: Args, result: Tensor) -> list[Extremes]:
    condition, *branches = args
    if len(branches) != 2 or not all(isinstance(branch, Tensor) and branch.numel() > 1 for branch in branches):
        return []
    if condition.dtype != torch.bool:
        return []
    return [extremes_of(torch.where(condition, result, 0)), extremes_of(torch.where(condition, 0, result))]


def _tag_as_parameter(parameter: Tensor) -> None:
    """So that its views are known."""
    if (storage := storage_of(parameter)) is not None:
        info_of(storage).is_parameter = True


def is_logging() -> bool:
    active = current_policy()
    return active is not None and active.finite is FiniteLevel.OP and not device.is_capturing()


def _is_an_optimizers() -> bool:
    """Its ops would cost many launches for each parameter, and no backtrace leads through them."""
    return not (torch.is_grad_enabled() or internals.autograd.is_in_backward()) and stack.is_called_by_an_optimizer()


def _is_in_a_formula() -> bool:
    """Whether a backward formula made this call, and no forward pass that a checkpoint repeats."""
    return internals.autograd.is_in_backward() and (not torch.is_grad_enabled() or stack.is_called_by_the_engine())


def out_of_sight(has_company: bool, step: Callable[..., Any], *args: Any) -> Any:
    """The op log's own work, which no other mode may see and whose errors may not stop the program."""
    try:
        with internals.modes.no_torch_function():
            if not has_company:
                return step(*args)
            with internals.modes.no_torch_dispatch():
                return step(*args)
    except Exception as error:
        device.absorb_unless_a_kernel_failed(error, "logging an op's result")
        return None
