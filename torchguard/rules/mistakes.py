"""The names of the silent mistakes. They guard no op, but `skip` takes them as it takes the rules."""

import enum


class Mistake(enum.Enum):
    WRONG_OPTIMIZER = "wrong_optimizer"
    UNCLEARED_GRADIENTS = "uncleared_gradients"
    DOUBLE_ACTIVATION = "double_activation"
    NOT_LOG_PROBABILITIES = "not_log_probabilities"
    TARGET_RANGE = "target_range"
    ONE_CLASS = "one_class"
    NOTHING_LOADED = "nothing_loaded"
    DDP_BYPASSED = "ddp_bypassed"
    SAME_ORDER = "same_order"
    NAN_WEIGHTS = "nan_weights"


MISTAKES = tuple(mistake.value for mistake in Mistake)
