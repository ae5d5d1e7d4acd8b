"""What every check needs: a safe moment, numbers from the device, the next backward passes, and a way to warn."""

from __future__ import annotations

import collections
import itertools
import threading
from typing import Any, Callable, Iterable, List, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer  # type: ignore[attr-defined,unused-ignore]

from ..messages import notes
from ..messages.text import Fact, compose, whereabouts
from ..rules.mistakes import Mistake
from ..runtime import backward, device, internals, stack
from ..runtime.backward import BackwardPass
from ..runtime.patching import Patches
from ..runtime.tensors import holds_its_data
from ..state import policy
from ..state.log import tell_once
from ..state.policy import Policy

Then = Callable[[List[float]], None]

_MOST_PASSES = 100
_MOST_WATCHES = 16  # each adds to the depth of the stack, and a program may have an optimizer for each parameter


class Look:
    """One check at one line. It may warn later, when the numbers that it has asked for have come."""

    def __init__(self, mistake: Mistake, active: Policy) -> None:
        self.active, self._name, self._sites = active, mistake.value, list(stack.sites())

    def warn(self, headline: str, *advice: str, facts: Iterable[Fact] = ()) -> None:
        users = (site for site in self._sites if not stack.is_installed(site.file))
        site = str(next(itertools.chain(users, self._sites), stack.UNKNOWN_SITE))
        self.active.count_mistake(self._name, site)
        way_out = f'If this is meant, skip=["{self._name}"] turns the warning off.'
        text = compose(notes.PREFIX + headline, facts, whereabouts(self._sites), *advice, way_out)
        tell_once(text, subject=f"{self._name} {site}")

    def read(self, vectors: Sequence[Tensor], then: Then) -> None:
        """`then` gets all their numbers. With `wait=False` that happens later, but in the order of asking."""
        on_a_gpu = [vector.device for vector in vectors if vector.is_cuda]
        if not self.active.wait:
            copies = [vector.to("cpu", non_blocking=True) for vector in vectors]
            events = [torch.cuda.current_stream(gpu).record_event() for gpu in set(on_a_gpu)]
            readings.append(Reading(copies, events, then))
            return _deliver()
        for _ in on_a_gpu:
            self.active.count_wait(self._name, str(stack.site()))
        with device.waits_allowed():
            then([number for vector in vectors for number in vector.tolist()])


class Reading(NamedTuple):
    copies: list[Tensor]
    events: list[Any]
    then: Then


readings: collections.deque[Reading] = collections.deque()  # that are on their way
_delivering = threading.Lock()


def _deliver() -> None:
    if not _delivering.acquire(blocking=False):
        return
    try:
        while readings and all(torch.cuda.is_initialized() and event.query() for event in readings[0].events):
            copies, _, then = readings.popleft()
            then([number for copy in copies for number in copy.tolist()])
    finally:
        _delivering.release()


def settings_for_a_look() -> Policy | None:
    """None while the guard is off, and where an op of ours would be recorded, transformed or captured."""
    active = policy.current()
    if active is None or internals.modes.is_traced_or_transformed() or internals.modes.is_tracing():
        return None
    return None if internals.dynamo.is_compiling() or device.is_capturing() else active


def look(mistake: Mistake, check: Callable[..., None], *args: Any) -> bool:
    """Call the check with a `Look` and the arguments. False if it could not be done now."""
    active = settings_for_a_look()
    return active is not None and mistake.value not in active.skip and _safely(check, Look(mistake, active), *args)


def deliver_readings() -> None:
    if settings_for_a_look() is not None:
        _safely(_deliver)


def _safely(work: Callable[..., None], *args: Any) -> bool:
    try:
        with policy.own_work(), internals.modes.unobserved(), torch.no_grad():
            work(*args)
    except Exception as error:
        device.absorb_unless_a_kernel_failed(error, "looking for mistakes")
        return False
    return True


def readable(tensor: Tensor) -> Tensor | None:
    """Its values on this rank, if they are ordinary floating-point numbers on the CPU or a GPU."""
    tensor = internals.tensors.local_part(tensor)
    is_ordinary = holds_its_data(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
    return tensor if is_ordinary and tensor.device.type in ("cpu", "cuda") else None


def readable_by_id(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(tensor): values for tensor in tensors if (values := readable(tensor)) is not None}


def read_norms(look: Look, tensors: dict[int, Tensor], then: Callable[[dict[int, float]], None]) -> None:
    """By the same keys. A norm is NaN only if a value is."""
    alike = collections.defaultdict(list)
    for key, tensor in tensors.items():
        alike[tensor.device, tensor.dtype].append(key)
    norms = []
    for (_, dtype), keys in alike.items():
        precise = torch.promote_types(dtype, torch.float32)  # half precision would not show a weight moving
        norms.append(torch.stack(internals.dispatch.foreach("norm")([tensors[key] for key in keys], dtype=precise)))
    order = [key for keys in alike.values() for key in keys]
    look.read(norms, lambda numbers: then(dict(zip(order, numbers))))


class BackwardWatch:
    """It follows the next backward passes, until it stops or they are too many. It stops if it has to miss one."""

    mistake: Mistake

    def __init__(self) -> None:
        self._patches, self._passes_left = Patches(), _MOST_PASSES
        if len(watches) < _MOST_WATCHES:
            backward.watch(self._patches, self._run)
            watches.add(self)

    @property
    def is_on(self) -> bool:
        return bool(self._patches)

    def stop(self) -> None:
        self._patches.undo()
        watches.discard(self)

    def before_backward(self, look: Look, roots: list[Any]) -> None:
        """`roots` are nodes."""

    def after_backward(self, look: Look) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        """Of any optimizer."""

    def look(self, check: Callable[..., None], *args: Any) -> None:
        if self.is_on and not look(self.mistake, check, *args):
            self.stop()

    def _run(self, run: Callable[[], Any], backward_pass: BackwardPass) -> Any:
        if not backward_pass.accumulates or internals.autograd.is_in_backward():
            return run()
        self._passes_left -= 1
        if self._passes_left < 0:
            self.stop()
        roots = backward_pass.roots
        self.look(lambda look: self.before_backward(look, [getattr(root, "grad_fn", None) for root in roots]))
        result = run()
        self.look(self.after_backward)
        return result


watches: set[BackwardWatch] = set()


def stop_all() -> None:
    for watch in list(watches):
        watch.stop()
    with _delivering:
        readings.clear()
