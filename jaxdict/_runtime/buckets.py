"""The few sizes that are compiled outside `jit`.

Each follows from a call's own arguments, and never from what has been compiled before, so results do not depend on
earlier calls. Their limits keep clear of round numbers and powers of two, near which real sizes gather.
"""


def bucket(count: int) -> int:
    """The size to pad a whole data set to: 9 or 13 times a power of two, which adds under a half."""
    unit = 4
    while 13 * unit < count:
        unit *= 2
    return 9 * unit if count <= 9 * unit else 13 * unit


def block_size(count: int, limit: int, one_call: bool) -> int:
    """The rows in each call of a function that treats every row alone.

    It is a power of four that covers the rows in up to three calls. Where padding costs less than a further call does,
    `one_call` makes it three times that.
    """
    if count <= 1:
        return 1
    size = 16
    while 3 * size < count:
        size *= 4
    return min(3 * size if one_call else size, limit)
