"""Plans the launches that spread tokens and combine rows."""

from pmpp.core.card import Card
from pmpp.core.errors import Unsupported
from pmpp.core.geometry import VECTOR_BYTES, ceil_div, round_up
from pmpp.core.plan import Buffer, Plan, Settings, Step
from pmpp.problems.routing import MAX_ROWS, CombineProblem, Matrix, SpreadProblem

#: Small blocks spread a few tokens over many multiprocessors.
_THREADS = 128
_WARP, _MOST_THREADS = 32, 1024


def _walk(source: Matrix, tokens: int, choices: int) -> tuple[int, Settings]:
    """The bytes of a word, and the settings that give a thread to each word of each token."""
    (_, width), (row, column), size = source.shape, source.strides, source.dtype.itemsize
    lanes = VECTOR_BYTES // size
    if column != 1 or source.misalignment or row % lanes or width % lanes:
        lanes = 1
    words = tokens * width // lanes
    return lanes * size, {
        "words": words,
        "width": width // lanes,
        "choices": choices,
        "row_step": row // lanes,
        "column_step": column,
        "blocks": ceil_div(words, _THREADS),
        "threads": _THREADS,
    }


def plan_spread(problem: SpreadProblem, card: Card) -> Plan:
    tokens, choices = problem.index.shape
    if (count := tokens * choices) > MAX_ROWS:
        raise Unsupported(f"index has {count} elements; the most is {MAX_ROWS}")
    rows, offsets, places = Buffer("out"), Buffer("second"), Buffer("third")
    order = {
        "count": count,
        "choices": choices,
        "experts": problem.experts,
        "token_step": problem.index.strides[0],
        "choice_step": problem.index.strides[1],
        "threads": min(round_up(max(count, 1), _WARP), _MOST_THREADS),
    }
    steps = [Step("routing_order", [Buffer("index"), offsets, places], order)]
    if count and problem.x.shape[1]:
        word, walk = _walk(problem.x, tokens, choices)
        steps.append(Step(f"routing_spread_{word}", [Buffer("x"), places, rows], walk))
    return Plan(steps)


def plan_combine(problem: CombineProblem, card: Card) -> Plan:
    word, walk = _walk(problem.rows, *problem.places.shape)
    settings = {
        **walk,
        "last_row": problem.rows.shape[0] - 1,
        "place_steps": problem.places.strides,
        "weight_steps": problem.weights.strides,
        "fp32_weights": problem.weights.dtype != problem.rows.dtype,
    }
    access = "vector" if word == VECTOR_BYTES else "single"
    name = f"routing_combine_{access}_{str(problem.rows.dtype).removeprefix('torch.')}"
    return Plan([Step(name, [*map(Buffer, ("rows", "places", "weights", "out"))], settings)])
