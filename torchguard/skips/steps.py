"""What a step is seen to do on its own thread, and clearing just that if the step is cut short.

Nothing here keeps a tensor alive or refers to one weakly, since the block may go on for long.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from torch import Tensor
from torch.nn import Parameter

from ..introspect import graphs
from ..runtime import backward, internals, stack
from ..runtime.backward import BackwardPass
from ..runtime.installed import BUILD
from ..runtime.internals.tensors import WeakView, key_of, storage_of
from ..runtime.patching import Patches
from ..runtime.tensors import holds_its_data, tensors_in
from ..state.internal_errors import absorb


@dataclass
class _Leaf:
    """A tensor that a backward pass has reached."""

    version: int | None  # of a parameter
    gradient_before: tuple[int, int | None] | None  # its id and version
    is_added_to: bool = False  # or else only `autograd.grad` was asked, and the program may store what that gave
    gradient: WeakView | None = None
    is_hidden: bool = False  # only the tensor itself leads to its gradient, which is sparse or a subclass


def _state_of(gradient: Tensor | None) -> tuple[int, int | None] | None:
    return None if gradient is None else (id(gradient), internals.tensors.version_of(gradient))


class Step:
    def __init__(self, statistics: dict[int, WeakView]) -> None:
        self._statistics = statistics
        self.has_stepped = False
        self.doubt: str | None = None  # why it is not known what to clear
        self.leaves: dict[int, _Leaf] = {}  # by id
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # that have begun to use their gradients
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()

    def before_backward(self, leaves: Sequence[Tensor], accumulates: bool) -> None:
        for leaf in leaves:
            if id(leaf) not in self.leaves:
                version = internals.tensors.version_of(leaf) if isinstance(leaf, Parameter) else None
                self.leaves[id(leaf)] = _Leaf(version, _state_of(leaf.grad))
            self.leaves[id(leaf)].is_added_to |= accumulates

    def note_statistics(self, nodes: Iterable[Any]) -> None:
        """So that later steps know them, even where no variable leads to their model."""
        for node in (node for node in nodes if "BatchNorm" in type(node).__name__):
            for name, tensor in internals.autograd.saved_tensors(node):
                if name.startswith("running_") and holds_its_data(tensor):
                    self._statistics[key_of(storage_of(tensor))] = WeakView(tensor)
        for key in [key for key, view in self._statistics.items() if not view.is_alive]:
            del self._statistics[key]

    def after_backward(self, leaves: Sequence[Tensor], is_complete: bool) -> None:
        for leaf in leaves:
            seen, gradient = self.leaves[id(leaf)], leaf.grad
            if gradient is not None:
                seen.gradient = WeakView(gradient) if holds_its_data(gradient) else None
                seen.is_hidden = seen.gradient is None and seen.version is not None
            elif is_complete and leaf.requires_grad and seen.version is not None:
                self.doubt = "a hook or a custom function has taken a parameter's gradient elsewhere"

    def note_an_optimizer(self, optimizer: Any, scaler: Any = None) -> None:
        self._optimizers.add(optimizer)
        self._scalers.update([] if scaler is None else [scaler])

    def has_moved_weights(self, known: Mapping[int, Tensor]) -> bool:
        """`known` are the tensors that can be found, by id. A program may update its weights with no optimizer."""
        weights = ((known.get(key), seen.version) for key, seen in self.leaves.items() if seen.version is not None)
        versions = ((internals.tensors.version_of(weight), then) for weight, then in weights if weight is not None)
        return self.has_stepped or any(now != then for now, then in versions)

    def why_it_cannot_clear(self, known: Mapping[int, Tensor]) -> str | None:
        is_lost = any(seen.is_hidden and key not in known for key, seen in self.leaves.items())
        return self.doubt or ("no variable leads to a parameter that got a sparse gradient" if is_lost else None)

    def clear(self, known: Mapping[int, Tensor]) -> None:
        """A gradient that was there before is filled with zeros, since it may be a view of a flat buffer."""
        for key, seen in self.leaves.items():
            leaf = known.get(key)
            if leaf is None or not leaf.is_leaf:
                _fill_with_zeros(None if seen.gradient is None else seen.gradient.get())
            elif seen.gradient_before is None:
                leaf.grad = None
            elif seen.is_added_to or _state_of(leaf.grad) != seen.gradient_before:
                _fill_with_zeros(leaf.grad)
        for parameter in self.parameters_of_optimizers():
            _fill_with_zeros(parameter.grad)
        for scaler in self._scalers:
            internals.training.make_ready(scaler, list(self._optimizers))

    def parameters_of_optimizers(self) -> list[Tensor]:
        return [own for optimizer in self._optimizers for group in optimizer.param_groups for own in group["params"]]


def _fill_with_zeros(gradient: Tensor | None) -> None:
    if gradient is not None:
        (gradient.detach_() if gradient.grad_fn is not None else gradient).zero_()


open_steps: ContextVar[tuple[Step, ...]] = ContextVar("torchguard.skipping", default=())


class Watcher:
    """It stays until `disable()`: taking a hook off while another thread's optimizer runs the hooks would fail that."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._lock = threading.Lock()
        self._in_backward: list[tuple[Step, ...]] = []  # of each thread that is waiting for the engine
        self.steps: weakref.WeakSet[Step] = weakref.WeakSet()  # that are open

    def start(self) -> None:
        if self._patches:
            return
        with self._lock:
            if not self._patches:
                backward.watch(self._patches, self._backward)
                if internals.training.SCALER is not None:
                    self._patches.wrap(internals.training.SCALER, "unscale_", self._unscale)
                if BUILD.release >= (2, 0):
                    for hook in internals.training.around_every_step(self._before_step, self._after_step):
                        self._patches.on_undo(hook.remove)

    def stop(self) -> None:
        with self._lock:
            self._patches.undo()
        for step in list(self.steps):
            step.doubt = "the guard was disabled within the block"

    def _steps(self) -> Iterable[Step]:
        """A checkpoint or a hook runs on the engine's own thread, on behalf of the one that called `backward()`."""
        steps = open_steps.get()
        if not steps and self._in_backward:
            context = internals.autograd.context_of_backward_caller()
            if context is not None:
                steps = context.get(open_steps, ())
            elif stack.is_on_a_thread_of_the_engine():
                steps = tuple(step for some in list(self._in_backward) for step in some)
                for step in steps if len(set(self._in_backward)) > 1 else ():
                    step.doubt = "backward passes of several threads ran at once, and cannot be told apart"
        return [step for step in steps if not step.has_stepped]

    def _backward(self, run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
        steps = tuple(self._steps())
        if not steps or internals.modes.is_tracing() or internals.modes.transforms_are_active():
            return run()
        roots, inputs, accumulates = backward_pass
        leaves: list[Tensor] = []
        with _watching(steps):
            # A root may be a GradientEdge.
            starts = [getattr(root, "node", None) or root.grad_fn for root in roots] if accumulates else []
            nodes = list(graphs.nodes_from(starts, math.inf))
            leaves = _leaves_of(roots, nodes, inputs, accumulates)
            for step in steps:
                step.note_statistics(nodes)
                step.before_backward(leaves, accumulates)
        self._in_backward.append(steps)
        is_complete = False
        try:
            result = run()
            is_complete = True
            return result
        finally:
            self._in_backward.remove(steps)
            with _watching(steps):
                for step in steps if accumulates else ():
                    step.after_backward(leaves, is_complete)

    @internals.dynamo.never_compiled
    def _unscale(self, unscale: Callable[..., Any], scaler: Any, args: Any, kwargs: Any) -> Any:
        for step in self._steps() if scaler.is_enabled() else ():
            step.note_an_optimizer(args[0] if args else kwargs["optimizer"], scaler)
        return unscale(*args, **kwargs)

    @internals.dynamo.never_compiled
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        for step in self._steps():
            step.note_an_optimizer(optimizer)

    @internals.dynamo.never_compiled
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        for step in self._steps():
            step.has_stepped = True


@contextlib.contextmanager
def _watching(steps: Sequence[Step]) -> Iterator[None]:
    try:
        with internals.modes.unobserved():
            yield
    except Exception as error:
        absorb(error, "watching a step")
        for step in steps:
            step.doubt = "its backward pass could not be watched"


def _leaves_of(roots: Any, nodes: Sequence[Any], inputs: Any, accumulates: bool) -> list[Tensor]:
    given = list(tensors_in(inputs))
    if given or not accumulates:
        return [leaf for leaf in given if leaf.is_leaf and (accumulates or isinstance(leaf, Parameter))]
    reached = (node.variable for node in nodes if internals.autograd.is_a_leaf(node))
    return [*(root for root in tensors_in(roots) if root.is_leaf), *reached]
