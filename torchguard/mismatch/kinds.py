"""torch's own words for a mismatch, in the releases that we support."""

from __future__ import annotations

import enum
import re

from ..messages.text import first_line


class Mismatch(enum.Enum):
    DEVICE = enum.auto()
    DTYPE = enum.auto()
    SHAPE = enum.auto()


_TYPES = (RuntimeError, ValueError, TypeError, IndexError, AssertionError, NotImplementedError)  # and no subclass
_OF_DEVICE_OR_DTYPE = (r"Input type \(.*\) and (weight|bias) type", r"Expected tensor for .* to have the same type")
_WORDS = {
    Mismatch.DEVICE: (
        *_OF_DEVICE_OR_DTYPE,
        r"[Ee]xpected all .*to be on the same device",
        r"Expected object of (device type|backend)",
        r"expected device \S+ but got device",
        r"All input tensors must be on the same device",
        r"indices should be either on cpu or on the same device",
        r"tensors are not at the same device",
        r"is not on the expected device",
        r"Tensor for .* is on CPU, but expected",
        r"Expected .* to have the same device",
        r"module must have its parameters and buffers on device",
        r"argument should be a 1D CPU int64 tensor|device type for generator but found",
        r"can't convert \S+ (device type )?tensor to numpy",
    ),
    Mismatch.DTYPE: (
        *_OF_DEVICE_OR_DTYPE,
        r"(must|to) have the same dtype",
        r"tensors are not the same dtype",
        r"[Ee]xpected (object of )?scalar type",
        r"Found dtype \w+ but expected",
        r"to have (one of the following )?scalar types?",
        r"\"\w+\" not implemented for '\w+'",
        r"result type \w+ can't be cast to",
        r"Expected (dtype \S+ for index|\w+\.dtype to be equal to)",
        r"tensors used as indices must be",
        r"Index put requires the source and destination dtypes",
        r"expected target dtype to be|Expected floating point type for target",
        r"could not infer output dtype|Can only calculate the mean of floating types",
        r"mixed dtype \(CPU\)|input dtype should be either floating point or complex",
        r"one_hot is only applicable to index tensor",
        r"input must have the type|input dtype \(\S+\) does not match weight dtype",
        r"expected condition to be a boolean|only supports boolean masks",
    ),
    Mismatch.SHAPE: (
        r"shapes cannot be multiplied|^size mismatch|inconsistent tensor size",
        r"Expected size for first two dimensions of batch2|Expected batch2_sizes",
        r"Expected tensor to have size \d+ at dimension",
        r"^einsum\(\): .*(subscript|dimension|broadcast)",
        r"The (expanded )?size of (the )?tensor .* must match",
        r"doesn't match the broadcast shape",
        r"shape '.*' is invalid for input of size|cannot reshape tensor of",
        r"Sizes of tensors must match|Tensors must have same number of dimensions|stack expects each tensor",
        r"split_with_sizes expects|the number of sizes provided|must be a \dD tensor|must be a matrix",
        r"must have the same number of (spatial )?dimensions|Size does not match at dimension",
        r"Expected key_padd\w+_mask|Expected `(attn|key_padding)_mask` shape",
        r"Dimension out of range|too many indices for tensor",
        r"number of dim(ension)?s .*(in permute|does not match the length)",
        r"shape mismatch: (value tensor|indexing tensors)|The shape of the (\w+ )?(attn_)?mask",
        r"Given (groups|transposed|normalized_shape|input size)",
        r"Kernel size can't be greater than|running_mean should contain|Expected more than 1 value per channel",
        r"Expected weight to be a vector of size|Expected number of channels in input",
        r"[Ee]xpected \d(D|-dimensional) .*input|Expected input to be \dD",
        r"input\.size\(-1\) must be equal|Expected hidden\S* size|was expecting embedding dimension",
        r"Expected input batch_size|Expected target size|[Tt]arget size \(.*\) .* input size",
        r"1D target tensor expected|multi-target not supported|only batches of spatial targets",
        r"weight tensor should be defined either for all",
        r"elements cannot be converted to Scalar|only one element tensors can be converted",
        r"grad can be implicitly created only for scalar outputs",
    ),
}


def kinds_of(error: BaseException) -> set[Mismatch]:
    """Only the first line counts: the rest of an error from a worker or a compiler quotes another error."""
    if type(error) not in _TYPES:
        return set()
    text = first_line(error)
    return {kind for kind, patterns in _WORDS.items() if re.search("|".join(patterns), text)}
