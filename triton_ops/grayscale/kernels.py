"""The grayscale kernels: one for rows that vectors can read, and one for any strides."""

# Triton needs tuples that grow, and its parser takes no annotation for them.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pmpp.triton_ops.hints import modifier, policy

#: Lanes for the pixels of a row that the vector path leaves; there are never more.
EDGE_LANES = tl.constexpr(32)


@triton.jit
def _pdl_wait(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _read(addresses, mask, LOADS: tl.constexpr):
    return tl.load(addresses, mask, cache_modifier=modifier(LOADS), eviction_policy=policy(LOADS))


@triton.jit
def _write(addresses, values, mask, STORES: tl.constexpr):
    tl.store(
        addresses, values, mask, cache_modifier=modifier(STORES), eviction_policy=policy(STORES)
    )


@triton.jit
def _weight(bits, PRECISION: tl.constexpr):
    # Weights travel as bit patterns, since Triton rounds a float argument to fp32.
    if PRECISION.is_fp64():
        weight = bits.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        weight = bits.to(tl.int32).to(tl.float32, bitcast=True)
    return weight


@triton.jit
def _saturate_cast(grey, OUT: tl.constexpr):
    if OUT.is_int():
        grey = tl.minimum(tl.where(grey > 0, grey, 0), (1 << OUT.primitive_bitwidth) - 1)
        # Adding 2^23 (2^52 in fp64) rounds to an integer, which is left in the low bits.
        if grey.dtype.is_fp64():
            grey = (grey + 2.0**52).to(tl.int64, bitcast=True)
        else:
            grey = (grey + 2.0**23).to(tl.int32, bitcast=True)
    elif not OUT.is_fp64():
        grey = grey.to(tl.float32)  # fp64 reaches 16 bits by way of fp32.
    return grey.to(OUT)


@triton.jit
def _grey(colours, weights, BGR: tl.constexpr, FLOOR_BIAS: tl.constexpr, OUT: tl.constexpr):
    """The result for a tuple of one or three channels, in the order they are stored."""
    if len(colours) == 1:
        grey = colours[0]
    else:
        grey = colours[2 if BGR else 0] * weights[0]
        grey = tl.fma(colours[1], weights[1], grey)
        grey = tl.fma(colours[0 if BGR else 2], weights[2], grey)
        if FLOOR_BIAS is not None:
            grey = tl.floor(grey + FLOOR_BIAS)
    return _saturate_cast(grey, OUT)


@triton.jit
def _load_pixels(
    pixels,
    mask,
    channel_stride,
    COLOURS: tl.constexpr,
    PRECISION: tl.constexpr,
    LOADS: tl.constexpr,
):
    colours = ()
    for _ in tl.static_range(COLOURS):
        colours += (_read(pixels, mask, LOADS).to(PRECISION),)
        pixels += channel_stride
    return colours


@triton.jit
def _columns(block):
    """The columns of a 2-D block, as a tuple. Each thread holds whole rows, so nothing moves."""
    if block.shape[1] == 2:
        columns = tl.split(block)
    else:
        halves = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1)
        left, right = tl.split(halves)
        columns = _columns(left) + _columns(right)
    return columns


@triton.jit
def _join(columns, FIRST: tl.constexpr, EVERY: tl.constexpr):
    """`columns[FIRST::EVERY]`, side by side along new axes of size two."""
    if len(columns) == EVERY:
        block = columns[FIRST]
    else:
        block = tl.join(_join(columns, FIRST, 2 * EVERY), _join(columns, FIRST + EVERY, 2 * EVERY))
    return block


@triton.jit
def _load_words(start, lanes, mask, STEP: tl.constexpr, WORDS: tl.constexpr, LOADS: tl.constexpr):
    """For each lane, its `STEP * WORDS` consecutive 32-bit words from `start` on, as a tuple."""
    first = tl.multiple_of(start.to(tl.pointer_type(tl.uint32)), 4 * WORDS)
    first += lanes * (STEP * WORDS)
    words = ()
    for vector in tl.static_range(STEP):
        if WORDS == 1:
            words += (_read(first + vector, mask, LOADS),)
        else:
            offsets = vector * WORDS + tl.arange(0, WORDS)
            words += _columns(_read(first[:, None] + offsets[None, :], mask[:, None], LOADS))
    return words


@triton.jit
def _element(words, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    """Element `INDEX` of a tuple of words, in fp32."""
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    bits = words[INDEX * BITS // 32] >> (INDEX * BITS % 32)
    if DTYPE.is_int():
        # Placed in the mantissa of 2^23: the conversion instruction is too slow for bytes.
        value = (bits & ((1 << BITS) - 1) | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    elif BITS == 16:
        value = bits.to(tl.uint16).to(DTYPE, bitcast=True).to(tl.float32)
    else:
        value = bits.to(tl.float32, bitcast=True)
    return value


@triton.jit(
    do_not_specialize=[
        *("red", "green", "blue", "channel_stride", "width", "row_blocks", "lines"),
        *("image_line_stride", "image_frame_stride", "out_line_stride", "out_frame_stride"),
    ],
    do_not_specialize_on_alignment=["image", "out"],
)
def rows_kernel(
    image,
    out,
    red,
    green,
    blue,
    channel_stride,
    width,
    row_blocks,
    lines,
    image_line_stride,
    image_frame_stride,
    out_line_stride,
    out_frame_stride,
    BGR: tl.constexpr,
    FLOOR_BIAS: tl.constexpr,
    PLANES: tl.constexpr,
    STEP: tl.constexpr,
    MANY_ROWS: tl.constexpr,
    TAIL: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    LOADS: tl.constexpr,
    STORES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each program converts a block of one row: `BLOCK` lanes of `WORDS` words to a channel.

    Every row of every plane, and of `out`, starts on a vector boundary. At least the last `TAIL`
    pixels of a row are read one by one; if it is None, rows are whole vectors.
    """
    IN: tl.constexpr = image.dtype.element_ty
    OUT: tl.constexpr = out.dtype.element_ty
    PIXELS: tl.constexpr = WORDS * 32 // IN.primitive_bitwidth
    OUT_BYTES: tl.constexpr = OUT.primitive_bitwidth // 8
    COLOURS: tl.constexpr = PLANES if STEP == 1 else 3
    weights = _weight(red, tl.float32), _weight(green, tl.float32), _weight(blue, tl.float32)

    row_block = tl.program_id(0)
    if MANY_ROWS:
        row = row_block // row_blocks
        row_block -= row * row_blocks
        frame, line = (row // lines).to(tl.int64), (row % lines).to(tl.int64)
        image += frame * image_frame_stride + line * image_line_stride
        out += frame * out_frame_stride + line * out_line_stride
    vectors = (width - (0 if TAIL is None else TAIL)) // PIXELS
    first_vector = row_block.to(tl.int64) * BLOCK
    column = first_vector * PIXELS
    lanes = tl.arange(0, BLOCK)
    mask = lanes < tl.minimum(vectors - first_vector, BLOCK).to(tl.int32)

    _pdl_wait(PDL)
    planes = ()
    start = image + column * STEP
    for _ in tl.static_range(PLANES):
        planes += (_load_words(start, lanes, mask, STEP, WORDS, LOADS),)
        start += channel_stride
    if TAIL is not None:
        edge = tl.arange(0, EDGE_LANES).to(tl.int64) + vectors * PIXELS
        # Triton 3.9's interpreter cannot broadcast the result of a comparison.
        on_edge = (edge < width) & (row_block.broadcast_to(EDGE_LANES) == 0)
        edge_colours = _load_pixels(
            image + edge * STEP, on_edge, channel_stride, COLOURS, tl.float32, LOADS
        )

    greys = ()
    for pixel in tl.static_range(PIXELS):
        colours = ()
        for colour in tl.static_range(COLOURS):
            if STEP == 1:
                colours += (_element(planes[colour], pixel, IN),)
            else:
                colours += (_element(planes[0], pixel * STEP + colour, IN),)
        greys += (_grey(colours, weights, BGR, FLOOR_BIAS, OUT),)
    target = tl.multiple_of(out + column, PIXELS * OUT_BYTES) + lanes * PIXELS
    if PIXELS == 1:
        _write(target, greys[0], mask, STORES)
    else:
        block = _join(greys, 0, 1).reshape(BLOCK, PIXELS)
        _write(target[:, None] + tl.arange(0, PIXELS)[None, :], block, mask[:, None], STORES)
    if TAIL is not None:
        _write(out + edge, _grey(edge_colours, weights, BGR, FLOOR_BIAS, OUT), on_edge, STORES)


@triton.jit(
    do_not_specialize=["red", "green", "blue", "channel_stride", "pixels"],
    do_not_specialize_on_alignment=["image", "out"],
)
def strided_kernel(
    image,
    out,
    red,
    green,
    blue,
    channel_stride,
    pixels,
    sizes,
    image_strides,
    out_strides,
    BGR: tl.constexpr,
    FLOOR_BIAS: tl.constexpr,
    COLOURS: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
    LOADS: tl.constexpr,
    STORES: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each lane converts one pixel, in out's order. The tuples list the axes, the fastest first."""
    weights = _weight(red, PRECISION), _weight(green, PRECISION), _weight(blue, PRECISION)
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    mask = index < pixels
    for axis in tl.static_range(len(sizes)):
        if axis == len(sizes) - 1:
            position = index.to(tl.int64)
        else:
            position = (index % sizes[axis]).to(tl.int64)
            index //= sizes[axis]
        image += position * image_strides[axis]
        out += position * out_strides[axis]

    _pdl_wait(PDL)
    colours = _load_pixels(image, mask, channel_stride, COLOURS, PRECISION, LOADS)
    _write(out, _grey(colours, weights, BGR, FLOOR_BIAS, out.dtype.element_ty), mask, STORES)
