"""Activation checkpointing."""

MODULE = "torch.utils.checkpoint"

# Where torch takes the function that it will run again, and the position of that argument. A release has some of them.
TAKERS_OF_THE_FUNCTION = {
    "CheckpointFunction.forward": 1,
    "_CheckpointFrame.__init__": 0,
    "_checkpoint_without_reentrant": 0,
}


def is_a_placeholder(packed: object) -> bool:
    """What a checkpoint stores in the graph in place of a tensor."""
    return type(packed).__module__ == MODULE
