"""Every private torch name that torchguard uses, by subject. These modules only ask torch; they decide nothing."""

from . import (
    autograd,
    collectives,
    cuda,
    dispatch,
    dynamo,
    frames,
    geometric,
    inductor,
    loaders,
    modes,
    modules,
    names,
    tables,
    tensors,
    training,
)

__all__ = [
    "autograd",
    "collectives",
    "cuda",
    "dispatch",
    "dynamo",
    "frames",
    "geometric",
    "inductor",
    "loaders",
    "modes",
    "modules",
    "names",
    "tables",
    "tensors",
    "training",
]
