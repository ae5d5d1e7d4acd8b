"""Random models with one planted cause of NaN, and some NaNs that do no harm."""

import collections
import contextlib
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchguard

from ..support import since

pytestmark = [since(2, 4), pytest.mark.filterwarnings("ignore")]
NAN, INF = float("nan"), float("inf")
WIDTH, BATCH, BATCHES = 6, 8, 4
NEVER_MASKED = 1  # a column, so that the planted cause always matters

# Each takes activations in (0, 1) and a mask, and spoils the masked elements. It is named for the op that does so.
FORWARD_CAUSES = {
    "log": lambda x, at: (x - 2 * at).log(),
    "log2": lambda x, at: (x * ~at).log2(),
    "sqrt": lambda x, at: (x - 2 * at).sqrt(),
    "rsqrt": lambda x, at: (x - 2 * at + 0.1).rsqrt(),
    "acos": lambda x, at: (x / 2 + 2 * at).acos(),
    "logit": lambda x, at: (x / 2 + 0.1 + 2 * at).logit(),
    "pow": lambda x, at: (x - 2 * at) ** 1.5,
    "div": lambda x, at: (x * ~at) / ((x + 1) * ~at),
    "exp": lambda x, at: (x + 200 * at).exp(),
    "reciprocal": lambda x, at: x * (~at).float().reciprocal(),  # which needs no gradient
    "softmax": lambda x, at: x.masked_fill(at.any(-1, keepdim=True), -INF).softmax(-1),
}
BACKWARD_CAUSES = {
    "sqrt": lambda x, at: (x * ~at).sqrt(),
    "pow": lambda x, at: (x * ~at) ** 0.5,
    "log1p": lambda x, at: torch.where(at, x, (x * ~at - 1.0 * at).log1p()),
}


def _discarded_by_where(x, mask):
    spread = mask.float()
    return torch.where(mask, spread / spread, x)


def _overwritten(x, mask):
    buffer = torch.full(x.shape, NAN)
    buffer[:, :2], buffer[:, 2:] = x[:, :2], x[:, 2:]
    return buffer


def _missing(mask):
    return torch.zeros(mask.shape).masked_fill(mask, NAN)


HARMLESS = [
    _discarded_by_where,
    _overwritten,
    lambda x, mask: torch.where(mask, (x.detach().nan_to_num(0, 0, 0).abs() + 1 - 1e9 * ~mask).log10(), x),
    lambda x, mask: (x + _missing(mask)).masked_fill(mask, 0),
    lambda x, mask: torch.cat([x, _missing(mask)], 1)[:, :WIDTH],
    lambda x, mask: x + _missing(mask).nan_to_num(),
    lambda x, mask: [x, (x.detach() * 0).mean() / 0][0],  # a metric
    lambda x, mask: x + (x + torch.tensor([-INF] + [0.0] * (WIDTH - 1))).softmax(-1),
]


class Planted(nn.Module):
    def __init__(self, function, rng):
        super().__init__()
        self.function, self.is_armed = function, False
        self.at = torch.rand(BATCH, WIDTH) < rng.choice([0, 0.1, 0.5])
        self.at[rng.randrange(BATCH), NEVER_MASKED] = True

    def forward(self, x):
        return self.function(x.float().sigmoid() * 0.9 + 0.05, self.at & self.is_armed)


class Harmless(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.function, self.mask = rng.choice(HARMLESS), torch.rand(BATCH, WIDTH) < 0.3
        self.mask[:, NEVER_MASKED] = False

    def forward(self, x):
        return self.function(x.float(), self.mask)


class Block(nn.Module):
    def __init__(self, rng, planted=None):
        super().__init__()
        extras = [Harmless(rng) for _ in range(rng.choice([0, 0, 1, 2]))]
        steps = [*extras, *filter(None, [planted])]
        rng.shuffle(steps)
        self.norm = nn.LayerNorm(WIDTH) if rng.random() < 0.5 else nn.Identity()
        self.first, self.middle, self.last = nn.Linear(WIDTH, WIDTH), nn.Sequential(*steps), nn.Linear(WIDTH, WIDTH)
        self.activation, self.is_residual = rng.choice([F.gelu, F.silu, torch.tanh]), rng.random() < 0.5
        self.reentrant = rng.choice([None, None, None, None, False, True])

    def compute(self, x):
        result = self.last(self.middle(self.activation(self.first(self.norm(x)))))
        return x + result if self.is_residual else result

    def forward(self, x):
        if self.reentrant is None or not x.requires_grad:
            return self.compute(x)
        return checkpoint(self.compute, x, use_reentrant=self.reentrant)


class Scene:
    def __init__(self, seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.phase = rng.choice(["forward"] * 6 + ["backward"] * 3 + ["input", "parameter"])
        causes = {"forward": FORWARD_CAUSES, "backward": BACKWARD_CAUSES}.get(self.phase)
        self.op = causes and rng.choice(list(causes))
        self.planted = causes and Planted(causes[self.op], rng)
        depth = rng.randint(1, 10)
        self.block = rng.randrange(depth)
        self.model = nn.Sequential(*(Block(rng, self.planted if at == self.block else None) for at in range(depth)))
        self.rows = [{"x": torch.randn(WIDTH), "y": torch.randn(WIDTH)} for _ in range(BATCH * BATCHES)]
        self.lacks_labels = rng.random() < 0.4
        for row in self.rows[::3] if self.lacks_labels else ():
            row["y"][rng.randrange(WIDTH)] = NAN
        self.bad_batch, self.bad_row = rng.randrange(BATCHES), rng.randrange(BATCH)
        self.clips, self.autocasts, self.accumulates = rng.random() < 0.5, rng.random() < 0.3, rng.choice([1, 1, 2])

    @property
    def guilty_samples(self):
        return {self.bad_batch * BATCH + self.bad_row} if self.phase == "input" else set()

    def train(self, is_planted=True):
        for sample in self.guilty_samples if is_planted else ():
            self.rows[sample]["x"][0] = NAN
        optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        for number, batch in enumerate(DataLoader(self.rows, BATCH)):
            is_due = is_planted and number == self.bad_batch
            if self.planted:
                self.planted.is_armed = is_due
            if self.phase == "parameter" and is_due:
                self.model[self.block].last.weight.data[0, 0] = NAN
            with torch.autocast("cpu") if self.autocasts else contextlib.nullcontext():
                errors = self.model(batch["x"]).float() - batch["y"]
            (errors[~batch["y"].isnan()] if self.lacks_labels else errors).square().mean().backward()
            if (number + 1) % self.accumulates == 0:
                if self.clips:
                    nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    def judge(self, error, level):
        """How the error names the cause, or that it names an innocent."""
        path = next((path for path, module in self.model.named_modules() if module is self.planted), None)
        modules = {"input": ["0.norm", "0.first"], "parameter": [f"{self.block}.last"]}.get(self.phase, [path])
        modules += [f"{self.block}.first"] * (level == "step" and bool(path))  # "in or just after"
        is_hedged = "  either  " in str(error) or "needs no gradient" in str(error)
        is_wrong = [
            not set(error.samples) <= self.guilty_samples,
            error.op not in (None, self.op),
            error.module not in (None, *modules) and not (is_hedged and error.op is None and level == "step"),
            error.phase != self.phase and not is_hedged and error.phase in ("input", "parameter"),
            self.phase == "forward" and not re.search(f"{self.op}|no gradient|checkpoint|other ops", str(error)),
        ]
        if any(is_wrong):
            return "an innocent"
        if (error.phase, error.op) == (self.phase, self.op) and "  either  " not in str(error):
            return "alone"
        return "among others" if (self.op or "already holds") in str(error) else "nothing"


def outcomes(level, seeds):
    found = collections.defaultdict(list)
    for seed in seeds:
        scene = Scene(seed)
        with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite=level):
            scene.train()
        found[scene.judge(caught.value, level)].append((seed, str(caught.value)))
        torchguard.disable()
    return found


@pytest.mark.parametrize("level", ["step", "op"])
@pytest.mark.parametrize("trials", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_planted_cause_is_named_and_no_innocent_one(level, trials):
    found = outcomes(level, range(trials))
    assert not found["an innocent"]
    if level == "op":
        assert len(found["alone"]) >= 0.95 * trials and not found["nothing"]


@pytest.mark.parametrize("level", ["step", "op"])
def test_the_other_nans_are_harmless(level):
    for seed in range(25):
        scene = Scene(seed)
        with torchguard.guard(finite=level):
            scene.train(is_planted=False)
        assert all(parameter.isfinite().all() for parameter in scene.model.parameters())
