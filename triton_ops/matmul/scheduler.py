"""The tile scheduler: which tile a program computes, with or without groups.

A group ends at its offset, clamped to at least the ends before it and at most the grouped size.
"""

import triton
import triton.language as tl

from pmpp.triton_ops.matmul.tiles import device_function


@device_function
def tile_position(tile_id, tiles_m, tiles_n, splits, GROUP_M: tl.constexpr):
    """A tile's matrix, split-K slice, row and column, by raster groups of `GROUP_M` rows."""
    layer, tile = tile_id // (tiles_m * tiles_n), tile_id % (tiles_m * tiles_n)
    first_row = tile // (GROUP_M * tiles_n) * GROUP_M
    height = tl.minimum(tiles_m - first_row, GROUP_M)
    in_group = tile - first_row * tiles_n
    return layer // splits, layer % splits, first_row + in_group % height, in_group // height


@triton.jit
def _max_pair(start, end, other_start, other_end):
    return tl.maximum(start, other_start), tl.maximum(end, other_end)


@triton.jit
def _add(group, start, end, first, other_group, other_start, other_end, other_first):
    return group + other_group, start + other_start, end + other_end, first + other_first


@device_function
def group_rows(offsets, stride, groups, num_groups, floor, m):
    """The first and end rows of each of `groups`. None lies before `floor` or past `m`."""
    before = tl.load(offsets + (groups - 1) * stride, (groups > 0) & (groups <= num_groups), 0)
    given = tl.load(offsets + groups * stride, groups < num_groups, 0)
    starts, ends = tl.associative_scan((before, tl.maximum(before, given)), 0, _max_pair)
    return tl.minimum(tl.maximum(starts, floor), m), tl.minimum(tl.maximum(ends, floor), m)


@device_function
def find_group(tile_id, groups, starts, ends, tile_starts, tile_ends):
    """The one of `groups` that holds a tile, with its first row, end row and first tile."""
    found = ((tile_starts <= tile_id) & (tile_id < tile_ends)).to(tl.int32)
    return tl.reduce((found * groups, found * starts, found * ends, found * tile_starts), 0, _add)


@device_function
def group_k_range(offsets, stride, group, k):
    """The start and end of one group along K."""
    earlier = tl.zeros((128,), tl.int32)
    for first in range(0, group, 128):
        index = first + tl.arange(0, 128)
        earlier = tl.maximum(earlier, tl.load(offsets + index * stride, index < group, 0))
    start = tl.minimum(tl.max(earlier, 0), k)
    return start, tl.minimum(tl.maximum(tl.load(offsets + group * stride), start), k)
