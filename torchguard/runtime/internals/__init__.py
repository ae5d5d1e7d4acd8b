"""Every private torch name that torchguard uses, by subject. These modules only ask torch; they decide nothing."""

from . import (
    autograd,
    checkpoint,
    cuda,
    dispatch,
    dynamo,
    frames,
    inductor,
    jit,
    loaders,
    modes,
    modules,
    names,
    ops,
    optimizers,
    scalers,
    tensors,
)

__all__ = [
    "autograd",
    "checkpoint",
    "cuda",
    "dispatch",
    "dynamo",
    "frames",
    "inductor",
    "jit",
    "loaders",
    "modes",
    "modules",
    "names",
    "ops",
    "optimizers",
    "scalers",
    "tensors",
]
