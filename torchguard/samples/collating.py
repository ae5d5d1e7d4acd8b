"""A batch that cannot be collated, and the samples that differ from the others."""

from __future__ import annotations

import collections
import itertools
import numbers
import re
from collections.abc import Mapping
from typing import Any, Dict, NamedTuple, Sequence

import torch

from ..introspect.objects import Found, Path, Walk, items_of, spelled
from ..messages.text import and_more, compose, dtype_name, listing
from ..runtime import internals
from ..runtime.internals.loaders import Collation
from ..state.internal_errors import unless_it_fails
from . import naming
from .batches import plain_copy
from .blame import samples_of
from .collators import keeps_the_order
from .indices import below_subsets, underlying
from .parts import copy_of, own_name
from .reloading import Loads, in_bounded_time, spread_over

HEADLINE = "this batch could not be collated"

_MOST_PARTS = 200  # of one sample
_MOST_SAMPLES = 3
_MOST_DIFFERENCES = 2
_COMPANIONS = 2  # the sound samples beside which a suspect is tried
_OTHERS = 16  # samples from all over the dataset, which show what is usual in it
_USUAL = 0.75  # of the samples
_MISSING = "is missing"
_NONE = "is None (a missing value)"
_UNEQUAL_SIZES = re.compile(r"equal size|Sizes of tensors must|not resizable|sequence of length|inhomogeneous shape")

Form = Dict[Path, str]  # for each part of a sample, in words that follow its name


class CollateNote(NamedTuple):
    text: str
    samples: tuple[Any, ...] = ()


def about(collation: Collation, error: BaseException) -> CollateNote | None:
    if not collation.facts.makes_batches:
        return None
    owners = (collation.facts.dataset, collation.facts.collate)
    return in_bounded_time(owners, lambda loads: _OddSampleSearch(collation, error, loads).verdict())


def without_loading(collation: Collation, error: BaseException) -> str | None:
    """For a program that may go on: the batch, and what stands out in the samples that are still at hand."""
    facts, asked = collation.facts, plain_copy(collation.indices)
    if not (facts.makes_batches and facts.is_map_style) or asked is None:
        return None
    is_in_order = internals.loaders.is_torchs_collate(facts.collate) and keeps_the_order(facts.dataset)
    forms = [_form_of(sample, False) for sample in collation.samples] if is_in_order else []
    usual, is_about_sizes = _usual_parts(forms), _UNEQUAL_SIZES.search(str(error))
    odd = [
        f"{naming.with_name(facts, underlying(facts.dataset, index), None)}: {_part(path)} {form.get(path, _MISSING)}, "
        f"and in most of this batch it {usual[path]}"
        for index, form in zip(samples_of(asked, facts)[0], forms)
        for path in _differences(form, usual)[:1]
        if is_about_sizes or form.get(path, _MISSING) in (_NONE, _MISSING)
    ]
    return compose(
        HEADLINE,
        [("batch", f"it has {naming.all_of(facts.dataset, asked)}")],
        [("differs", text) for text in odd[:_MOST_SAMPLES]],
        [("dataset", naming.describe_dataset(facts.dataset))],
        "If the sizes are meant to vary, pad them in a collate_fn." if is_about_sizes else None,
        "If a sample is the cause, torchguard.scan(loader, step) finds it.",
    )


def _contrast(form: Form, path: Path, usual: Form) -> str:
    return f"{_part(path)} {form.get(path, _MISSING)}, and in most samples it {usual[path]}"


class _Aspect(str):
    """The last step of a path, for one thing about a shape. A sequence's length may vary, and its width not."""


class _OddSampleSearch:
    def __init__(self, collation: Collation, error: BaseException, loads: Loads) -> None:
        self._facts, self._error, self._loads = collation.facts, error, loads
        self._asked, self._samples = plain_copy(collation.indices), collation.samples
        self._indices: Sequence[Any] | None = None  # of each of the samples
        others: list[Any] = []
        if self._facts.is_map_style and self._asked is not None:
            indices = samples_of(self._asked, self._facts)[0]
            # The collate function may have sorted the list, and changed the samples.
            is_in_order = internals.loaders.is_torchs_collate(self._facts.collate) and keeps_the_order(
                self._facts.dataset
            )
            samples = self._samples if self._samples and is_in_order else self._load(indices)
            if samples:
                self._samples, self._indices = samples, indices
            if all(type(index) is int for index in indices):
                others = self._load([at for at in spread_over(self._facts.dataset, _OTHERS) if at not in indices])
        self._pool = [*self._samples, *others]  # a batch's majority may be the odd ones of the dataset
        self._forms = [_form_of(sample, "can't be cast" in str(error)) for sample in self._pool]

    def _load(self, indices: Sequence[Any]) -> list[Any]:
        """All of them, or none."""
        results = self._loads(self._facts, list, [[index] for index in indices]) if indices else []
        is_whole = len(results) == len(indices) and all(type(result) is list and len(result) == 1 for result in results)
        return [result[0] for result in results] if is_whole else []

    def verdict(self) -> CollateNote | None:
        if len(self._samples) < 2:
            return None
        usual, batch = _usual_parts(self._forms), range(len(self._samples))
        differences = [_differences(form, usual) for form in self._forms]
        sound = [at for at, found in enumerate(differences) if not found][:_COMPANIONS]
        if sound and self._can_be_collated(sound):
            suspects = (at for at in batch if differences[at] and self._loads.seconds_left())
            guilty = [at for at in suspects if not self._can_be_collated([*sound, at])]
            if guilty and self._can_be_collated([at for at in batch if at not in guilty] or sound):
                return self._accuse({at: differences[at] for at in guilty}, usual)
        return self._about_variety(usual)

    def _can_be_collated(self, positions: Sequence[int]) -> bool:
        batch = [copy_of(self._pool[at]) for at in sorted(positions)]
        return not isinstance(unless_it_fails(lambda: self._facts.collate(batch)), Exception)

    def _accuse(self, guilty: dict[int, list[Path]], usual: Form) -> CollateNote:
        facts = []
        for at, paths in itertools.islice(guilty.items(), _MOST_SAMPLES):
            found = [_contrast(self._forms[at], path, usual) for path in paths[:_MOST_DIFFERENCES]]
            facts.append(("sample", f"{self._name(at)}: {'; '.join(found)}"))
        if len(guilty) > _MOST_SAMPLES:
            facts.append(("sample", and_more(len(guilty) - _MOST_SAMPLES)))
        named = () if self._indices is None else tuple(self._number(at) for at in guilty)
        proof = f"The batch can be collated without {'it' if len(guilty) == 1 else 'them'}."
        return CollateNote(compose(HEADLINE, facts, self._about_the_dataset(), proof), named)

    def _about_variety(self, usual: Form) -> CollateNote | None:
        """Where there is no usual form, no sample is wrong."""
        forms = self._forms[: len(self._samples)]
        varied = (path for path in _paths_in(forms) if len({form.get(path) for form in forms}) > 1)
        path = next((path for path in varied if path not in usual), None)
        is_about_sizes = _UNEQUAL_SIZES.search(str(self._error))
        if path is None or not (is_about_sizes or internals.loaders.is_torchs_collate(self._facts.collate)):
            return None
        first_of_each = {form.get(path, _MISSING): at for at, form in reversed(list(enumerate(forms)))}
        shown = sorted(first_of_each.items(), key=lambda pair: pair[1])[:_MOST_SAMPLES]
        fact = f"{_part(path)} {listing([f'{form} in {self._name(at)}' for form, at in shown])}"
        advice = "Make them alike: resize or pad them in the dataset, or in a collate_fn."
        if {_NONE, _MISSING} & set(first_of_each):
            advice = "Fill in the missing values, or leave that field out if the step does not use it."
        return CollateNote(compose(HEADLINE, [("samples", f"differ: {fact}")], self._about_the_dataset(), advice))

    def _number(self, at: int) -> Any:
        return at if self._indices is None else underlying(self._facts.dataset, self._indices[at])

    def _name(self, at: int) -> str:
        name = own_name(self._samples[at])
        if self._indices is not None:
            return naming.with_name(self._facts, self._number(at), name)
        return f"item {at} of the batch" + "".join(f" ({remark})" for remark in naming.name_in_words(name))

    def _about_the_dataset(self) -> list[tuple[str, str]]:
        dataset = self._facts.dataset
        if not self._facts.is_map_style:
            return [("dataset", type(below_subsets(dataset)).__name__)]
        is_unnumbered = self._indices is None and self._asked is not None
        batch = [("batch", f"it has {naming.all_of(dataset, self._asked)}")] if is_unnumbered else []
        return [*batch, ("dataset", naming.describe_dataset(dataset))]


def _part(path: Path) -> str:
    steps = tuple(step for step in path if not isinstance(step, _Aspect))
    return f"sample{spelled(steps)}" if steps else "the sample"


def _has_parts(found: Found) -> bool:
    if isinstance(found.value, (list, tuple)):
        return not all(isinstance(item, numbers.Number) for item in found.value)
    return isinstance(found.value, Mapping) and items_of(found.value) is not None


def _form_of(sample: Any, with_dtypes: bool) -> Form:
    form: Form = {}
    for path, value, _, _ in Walk([Found((), sample)], _has_parts, _MOST_PARTS, _MOST_PARTS, with_plain_values=True):
        if isinstance(value, torch.Tensor) or type(value).__name__ in ("ndarray", "memmap"):
            form[path] = f"is {dtype_name(value)}{list(value.shape)}" if with_dtypes else f"is {list(value.shape)}"
            form[(*path, _Aspect("rank"))] = f"has rank {len(value.shape)}"
            for dim, size in enumerate(value.shape):
                form[(*path, _Aspect("rank"), _Aspect(dim))] = f"has size {size} in dimension {dim}"
        elif isinstance(value, Mapping):
            form[path] = "is a mapping"
        elif isinstance(value, (list, tuple)):
            form[path] = f"has {len(value):,} {'item' if len(value) == 1 else 'items'}"
        else:
            kind = "number" if isinstance(value, numbers.Number) else type(value).__name__
            form[path] = _NONE if value is None else f"is a {kind}"
    return form


def _paths_in(forms: Sequence[Form]) -> list[Path]:
    return sorted(dict.fromkeys(path for form in forms for path in form), key=len)


def _usual_parts(forms: Sequence[Form]) -> Form:
    """Those that nearly all the samples agree on."""
    counts = {path: collections.Counter(form.get(path, _MISSING) for form in forms) for path in _paths_in(forms)}
    commonest = {path: count.most_common(1)[0] for path, count in counts.items()}
    return {path: form for path, (form, count) in commonest.items() if count >= _USUAL * len(forms)}


def _differences(form: Form, usual: Form) -> list[Path]:
    """Without those that lie within another."""
    found = [path for path, expected in usual.items() if form.get(path, _MISSING) != expected]
    return [path for path in found if not any(path[:depth] in found for depth in range(len(path)))]
