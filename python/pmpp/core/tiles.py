"""Tiles for memory-bound ops, where an input's fastest axis is not the result's."""

from pmpp.core.geometry import round_up


def tile_shape(elements: int, height: int, x_size: int, y_size: int) -> tuple[int, int]:
    """The width and height of a tile of `elements`: `height` unless an axis is too short for it."""
    height = min(height, elements)
    while 2 * x_size <= elements // height:
        height *= 2
    while 2 * y_size <= height:
        height //= 2
    return elements // height, height


def percent_filled(tile: tuple[int, int], x_size: int, y_size: int) -> int:
    """How much of the tiles that cover a plane lies inside it. A partial tile costs a full one."""
    return 100 * x_size * y_size // (round_up(x_size, tile[0]) * round_up(y_size, tile[1]))
