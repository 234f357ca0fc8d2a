"""grayscale's values, layouts and errors, on every back end."""

import math

import numpy as np
import pytest
import torch
from support import Guarded, assert_same_bits, run_python
from support.grayscale import DTYPES, LAYOUTS, noise, oracle

import pmpp

U8, U16, F16, BF16, F32, F64 = DTYPES
INF, NAN = math.inf, math.nan
PRIMARIES = [[255, 0, 0], [0, 255, 0], [0, 0, 255]]


@pytest.fixture
def grayscale(target):
    """The op on `target`, for an image on any device."""

    def call(image, **options):
        return pmpp.grayscale(image.to(target.device), backend=target.backend, **options)

    return call


VALUES = {
    "primaries": (U8, PRIMARIES, {}, [76, 150, 29]),
    "bgr": (U8, PRIMARIES, {"bgr": True}, [29, 150, 76]),
    "weights stay red first": (U8, PRIMARIES, {"bgr": True, "weights": (1, 0, 0)}, [0, 0, 255]),
    "grey stays grey": (U8, [[v] * 3 for v in range(256)], {}, list(range(256))),
    "ties to even": (U8, [[1, 0, 0], [3, 0, 0], [5, 0, 0]], {"weights": (0.5, 0, 0)}, [0, 2, 2]),
    "saturates": (U8, PRIMARIES, {"weights": (2, -1, 1e30)}, [255, 0, 255]),
    "uint16": (U16, [[65535] * 3, [65535, 0, 0]], {}, [65528, 19588]),
    "uint16 saturates": (U16, [[9, 0, 0], [0, 9, 0]], {"weights": (1e4, -1, 0)}, [65535, 0]),
    "pillow": (U8, [[0, 1, 201], [255] * 3], {"standard": "pillow"}, [24, 255]),
    "opencv": (U8, [[0, 1, 201], [255] * 3], {"standard": "opencv"}, [23, 255]),
    "torchvision": (U8, [[255] * 3], {"standard": "torchvision"}, [254]),
    "a standard's level": (U8, PRIMARIES, {"standard": "pillow", "out_dtype": F16}, [76, 150, 29]),
    "no rescaling": (U8, [[255, 0, 0]], {"out_dtype": F16}, [76.25]),
    "scaled": (U8, PRIMARIES, {"weights": (1 / 255, 0.5 / 255, 0), "out_dtype": F16}, [1, 0.5, 0]),
    "alpha is not read": (F32, [[4, 8, 16, NAN]], {"weights": (1, 0.5, 0.25)}, [12]),
    "one channel": (F32, [[INF], [-0.0], [0.1]], {"weights": (2, 2, 2)}, [INF, -0.0, 0.1]),
    "non-finite": (F32, [[INF, 0, 0], [INF, -INF, 0], [0, 0, NAN]], {}, [INF, NAN, NAN]),
    "subnormal": (F32, [[2**-148, 0, 0]], {"weights": (0.5, 0, 0)}, [2**-149]),
    "to integer": (F32, [[NAN] * 3, [INF] * 3, [-9] * 3], {"out_dtype": U8}, [0, 255, 0]),
    "summed in fp32": (F16, [[60000, 60000, -60000]], {"weights": (1, 1, 1)}, [60000]),
    "summed in fp64": (F64, [[1, 0, 0], [0, 1, 0], [0, 0, 1]], {}, [0.2989, 0.587, 0.114]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
@pytest.mark.parametrize("name", VALUES)
def test_values(grayscale, name):
    dtype, pixels, options, greys = VALUES[name]
    for repeats in 1, 67:  # Too few pixels for the vector kernels, then enough.
        image = torch.tensor(pixels * repeats, dtype=dtype)
        expected = torch.tensor(greys * repeats, dtype=options.get("out_dtype", dtype))
        assert_same_bits(grayscale(image, **options), expected)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((3,), {}, ()),
        ((3,), {"keepdim": True}, (1,)),
        ((0, 5, 3), {}, (0, 5)),
        ((3, 5, 3), {}, (3, 5)),
        ((3, 5, 3), {"channel_dim": 0}, (5, 3)),
        ((2, 4, 5, 7), {"channel_dim": -3, "keepdim": True}, (2, 1, 5, 7)),
    ],
)
def test_shapes(grayscale, shape, options, expected):
    image = noise(shape, U8)
    grey = grayscale(image, **options)
    assert grey.shape == expected
    assert grey.is_contiguous()
    assert_same_bits(grey, oracle(image, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "out_dtype"), [(U8, U8), (U8, F16), (BF16, BF16), (F32, F32)])
def test_layouts(grayscale, target, layout, dtype, out_dtype):
    if target.interpreted and dtype == BF16:
        dtype = out_dtype = F16
    image = LAYOUTS[layout](noise((2, 3, 2320, 4), dtype).to(target.device))
    out = Guarded(image.shape[:-1], out_dtype, target.device)
    assert grayscale(image, out_dtype=out_dtype, out=out.tensor) is out.tensor
    assert_same_bits(out.tensor, oracle(image, out_dtype=out_dtype))
    out.assert_intact()


def test_fp64_reaches_16_bits_through_fp32(grayscale):
    image = torch.full((4, 3), 1 + 2**-11 + 2**-40, dtype=F64)  # A tie only once it is in fp32.
    assert grayscale(image, weights=[1.0, 0.0, 0.0], out_dtype=F16).tolist() == [1] * 4


def test_one_channel_is_a_copy(grayscale, target):
    image = torch.ones(5, 1, device=target.device)
    grayscale(image).zero_()
    assert image.sum() == 5


def every_colour(target):
    """All 2^24 colours as one picture; the interpreter has time for one in 1021."""
    codes = torch.arange(0, 1 << 24, 1021 if target.interpreted else 1, dtype=torch.int32)
    image = codes.view(torch.uint8).view(-1, 4)[:, :3].contiguous()
    return image.view(1 if target.interpreted else 4096, -1, 3)


def by_library(standard, image):
    if standard == "pillow":
        picture = pytest.importorskip("PIL.Image").fromarray(image.numpy())
        return torch.from_numpy(np.array(picture.convert("L")))
    if standard == "opencv":
        cv2 = pytest.importorskip("cv2")
        return torch.from_numpy(cv2.cvtColor(image.numpy(), cv2.COLOR_RGB2GRAY))
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    return functional.rgb_to_grayscale(image.permute(2, 0, 1))[0]


@pytest.mark.parametrize("standard", ["pillow", "opencv", "torchvision"])
def test_standard_equals_its_library_on_every_colour(grayscale, target, standard):
    image = every_colour(target)
    assert_same_bits(grayscale(image, standard=standard), by_library(standard, image))


@pytest.mark.parametrize(
    ("standard", "dtype", "epsilons"),
    [
        ("opencv", U16, 0),
        ("opencv", F32, 2),
        ("torchvision", U16, 0),
        ("torchvision", F16, 2),
        ("torchvision", F32, 0),
        ("torchvision", F64, 1),
    ],
)
def test_standard_follows_its_library_on_other_dtypes(grayscale, target, standard, dtype, epsilons):
    if target.interpreted and dtype == F64:
        epsilons += 1  # The interpreter has no fused multiply-add for fp64.
    image = noise((128, 129, 3), dtype)
    image = image.abs() if dtype.is_floating_point else image
    grey, expected = grayscale(image, standard=standard).cpu(), by_library(standard, image)
    if epsilons:
        torch.testing.assert_close(grey, expected, rtol=epsilons * torch.finfo(dtype).eps, atol=0)
    else:
        assert_same_bits(grey, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_default_equals_the_cpu_on_every_colour(backend):
    codes = torch.arange(1 << 24, dtype=torch.int32)
    image = codes.view(torch.uint8).view(-1, 4)
    assert_same_bits(pmpp.grayscale(image.cuda(), backend=backend), pmpp.grayscale(image))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_past_two_billion_pixels(backend):
    """Weights that pick out blue make the image its own oracle."""
    size = 2**31 + 2**20
    if torch.cuda.mem_get_info()[0] < 6 * size:
        pytest.skip("needs 13 GB of free GPU memory")
    memory = torch.empty(3 * size, dtype=U8, device="cuda")
    memory.view(torch.int64).random_()
    views = {
        "dense": ((size, 3), (3, 1)),
        "planar": ((size, 3), (1, size)),
        "crop": ((size // 4099, 4097, 3), (3 * 4099, 3, 1)),
        "strided": ((size, 3), (2, 1)),
    }
    for name, layout in views.items():
        image = memory.as_strided(*layout)
        grey = pmpp.grayscale(image, weights=(0, 0, 1), backend=backend)
        assert torch.equal(grey, image[..., 2]), name
        del grey


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_allocated(backend, layout):
    image = LAYOUTS[layout](noise((2, 3, 2320, 4), U8).cuda())
    out = pmpp.grayscale(image, backend=backend)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    pmpp.grayscale(image, backend=backend, out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "error", "message"),
    [
        ((3, 8, 9), U8, {}, ValueError, r"axis 2 .* has 9; did you mean channel_dim=0\?"),
        ((1, 8, 9, 4), U8, {"channel_dim": 1}, ValueError, r"has 8; did you mean channel_dim=3\?"),
        ((8, 2), U8, {}, ValueError, r"1, 3 or 4 channels.* has 2$"),
        ((8, 0), U8, {}, ValueError, "has 0"),
        ((), U8, {}, ValueError, "needs an axis of channels"),
        ((8, 3), U8, {"channel_dim": 2}, IndexError, "channel_dim=2 is out of range"),
        ((8, 3), torch.int32, {}, TypeError, "image has dtype torch.int32"),
        ((8, 3), U8, {"out_dtype": torch.int8}, TypeError, "out_dtype has dtype torch.int8"),
        ((8, 3), U8, {"standard": "PIL"}, ValueError, "one of 'pillow'.* not 'PIL'"),
        ((8, 3), F32, {"standard": "pillow"}, TypeError, "'pillow' has dtype torch.float32"),
        ((8, 3), F16, {"standard": "opencv"}, TypeError, "'opencv' has dtype torch.float16"),
        ((8, 3), U8, {"standard": "opencv", "weights": (1, 0, 0)}, ValueError, "own weights"),
        ((8, 3), U8, {"weights": (1, 0)}, ValueError, "three finite numbers"),
        ((8, 3), U8, {"weights": (1, 0, NAN)}, ValueError, "three finite numbers"),
        ((8, 3), U8, {"weights": (1, 0, 1e39)}, ValueError, "three finite numbers"),
    ],
)
def test_bad_input(grayscale, shape, dtype, options, error, message):
    with pytest.raises(error, match=message):
        grayscale(torch.zeros(shape, dtype=dtype), **options)


def test_compiled_formula_keeps_integer_levels():
    """Inductor orders and fuses float arithmetic as it likes, which must not move a level."""
    image = torch.arange(1 << 24, dtype=torch.int32).view(torch.uint8).view(-1, 4)

    def both(image):
        standards = None, "torchvision"
        return [pmpp.grayscale(image, standard=s, backend="torch") for s in standards]

    for compiled, eager in zip(
        torch.compile(both, fullgraph=True)(image), both(image), strict=True
    ):
        assert_same_bits(compiled, eager)


def test_the_cpus_short_way_gives_the_formulas_level_for_every_colour(monkeypatch):
    codes = torch.arange(1 << 24, dtype=torch.int32)
    frames = codes.view(torch.uint8).view(2, 2048, 4096, 4)
    short_way = pmpp.grayscale(frames, bgr=True)
    monkeypatch.setattr("pmpp.ops.grayscale.cpu.serves", lambda image, luma: False)
    for part, expected in zip(frames.view(64, -1, 4), short_way.view(64, -1), strict=True):
        assert torch.equal(pmpp.grayscale(part, bgr=True), expected)


def test_a_cpu_that_does_not_fuse_gives_the_same_levels():
    code = """
import torch, pmpp
from support.grayscale import noise, oracle
image = noise((1 << 18, 3), torch.uint8)
assert torch.equal(pmpp.grayscale(image), oracle(image))
"""
    run_python(code, ATEN_CPU_CAPABILITY="default")
