"""Tiles for memory-bound ops, where an input's fastest axis is not the result's."""

from pmpp.core.geometry import round_up

#: Bounds on `percent_filled`. From the first on, a smaller tile gains nothing. Below the second,
#: scalar loads of a transposed input are faster than any tile.
WELL_FILLED, MIN_FILLED = 70, 40


def tile_shape(elements: int, height: int, x_size: int, y_size: int) -> tuple[int, int]:
    """The width and height of a tile of `elements`: `height` unless an axis is too short for it."""
    height = min(height, elements)
    while 2 * x_size <= elements // height:
        height *= 2
    while 2 * y_size <= height:
        height //= 2
    return elements // height, height


def percent_filled(tile: tuple[int, int], x_size: int, y_size: int) -> int:
    """How much of the tiles that cover a plane lies inside it, up to `WELL_FILLED`."""
    covered = round_up(x_size, tile[0]) * round_up(y_size, tile[1])
    return min(100 * x_size * y_size // covered, WELL_FILLED)
