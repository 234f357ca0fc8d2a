"""Plans the launches that spread tokens and combine rows."""

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.problems.routing import MAX_ROWS, CombineProblem, Matrix, SpreadProblem

#: Small CTAs spread a few tokens over many SMs.
_THREADS = 128
_WARP, _MAX_THREADS = 32, 1024


def _word_settings(source: Matrix, tokens: int, top_k: int) -> tuple[int, Settings]:
    """The bytes that a thread loads at a time, and the settings for a thread per such word."""
    (_, width), (row, column), size = source.shape, source.strides, source.dtype.itemsize
    lanes = VECTOR_BYTES // size
    if column != 1 or source.misalignment or row % lanes or width % lanes:
        lanes = 1
    words = tokens * width // lanes
    return lanes * size, {
        "num_words": words,
        "width": width // lanes,
        "top_k": top_k,
        "row_stride": row // lanes,
        "column_stride": column,
        "blocks": ceil_div(words, _THREADS),
        "threads": _THREADS,
    }


def plan_spread(problem: SpreadProblem, card: Card) -> Plan:
    tokens, top_k = problem.index.shape
    if (count := tokens * top_k) > MAX_ROWS:
        raise Unsupported(f"index has {count} elements; the most is {MAX_ROWS}")
    rows, offsets, places = Buffer("out"), Buffer("second"), Buffer("third")
    sort = {
        "count": count,
        "top_k": top_k,
        "experts": problem.experts,
        "token_stride": problem.index.strides[0],
        "choice_stride": problem.index.strides[1],
        "threads": min(round_up(max(count, 1), _WARP), _MAX_THREADS),
    }
    steps = [Step("routing_sort", [Buffer("index"), offsets, places], sort)]
    if count and problem.x.shape[1]:
        word_bytes, layout = _word_settings(problem.x, tokens, top_k)
        steps.append(Step(f"routing_spread_{word_bytes}", [Buffer("x"), places, rows], layout))
    return Plan(steps)


def plan_combine(problem: CombineProblem, card: Card) -> Plan:
    word_bytes, layout = _word_settings(problem.rows, *problem.places.shape)
    settings = {
        **layout,
        "last_row": problem.rows.shape[0] - 1,
        "place_strides": problem.places.strides,
        "weight_strides": problem.weights.strides,
        "fp32_weights": problem.weights.dtype != problem.rows.dtype,
    }
    access = "vector" if word_bytes == VECTOR_BYTES else "scalar"
    name = f"routing_combine_{access}_{str(problem.rows.dtype).removeprefix('torch.')}"
    return Plan([Step(name, [*map(Buffer, ("rows", "places", "weights", "out"))], settings)])
