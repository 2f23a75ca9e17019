"""Converting a matrix a few rows at a time, so that loading needs little spare memory."""

from specframe.core.math_utils import cdiv

_SLAB_WEIGHTS = 2**21


def slabs(outputs: int, inputs: int, multiple: int) -> list[slice]:
    """Slices that cover the outputs, each starting at a multiple of `multiple`."""
    size = multiple * cdiv(_SLAB_WEIGHTS, multiple * inputs)
    return [slice(start, min(start + size, outputs)) for start in range(0, outputs, size)]
