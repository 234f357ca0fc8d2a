"""The ways in which the fitted kernel can cover a product, and what each needs of a block."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div

SLAB_BYTES, SLAB_DEPTH = 128, 64
#: The weights that one instruction takes, and the step in which it takes tokens.
PIECE, STEP = 64, 8
#: The table of groups may take this many entries of shared memory from the stages.
MAX_GROUPS = 4096
#: More stages gain nothing, and each has barriers to set up.
MAX_STAGES = 32
#: With so few tokens DRAM is the limit, and more bytes in flight in a block only queue longer.
FEW_TOKENS, IN_FLIGHT_BYTES = 16, 112 << 10
#: The epilogue takes this many tokens at a time.
ROUND_TOKENS = 32
#: For the barriers, and for each consumer's epilogue, which needs twice that if TMA writes.
BARRIER_BYTES, BUFFER_BYTES = 1024, 8192


class Tiling(NamedTuple):
    """A block's tile: rows of `a`, the tokens, by pieces of `b`'s columns, the weights.

    To compare many at once, the fields may be arrays.
    """

    tokens: int
    #: Weights in a piece, and pieces for each consumer.
    piece: int = PIECE
    stack: int = 1
    consumers: int = 1
    #: Whether two consumers take turns at tiles; otherwise each takes half of a wider one.
    ping_pong: bool = False
    #: Blocks of a cluster that share weights, and that share tokens.
    down: int = 1
    across: int = 1
    #: Slabs of K in a stage.
    slabs: int = 1
    #: Whether one block adds up all the chunks of K.
    folds: bool = False
    splits: int = 1
    #: Whether `a` and `b` change places, which gives N the steps of 8, and M those of 64.
    swapped: bool = False

    @property
    def pieces(self) -> int:
        return self.stack * (self.consumers - self.ping_pong)

    @property
    def blocks(self) -> int:
        """In a cluster."""
        return self.down * self.across

    @property
    def stage_bytes(self) -> int:
        return (self.pieces * self.piece + self.tokens) * self.slabs * SLAB_BYTES

    def ring_offset(self, by_tma: bool) -> int:
        return BARRIER_BYTES + self.consumers * BUFFER_BYTES * (1 + by_tma)

    def tail_bytes(self, groups: int) -> int:
        """After the stages: the table of groups, and room for a whole piece's read of the last."""
        return max(8 * (groups + 1), (PIECE - self.piece - self.tokens) * SLAB_BYTES)

    def stages(self, card: Card, other_bytes: int, least: Callable[..., Any] = min) -> Any:
        """As many as fit beside `other_bytes`. For arrays, `least` is `np.minimum`."""
        room = card.shared_memory - other_bytes
        useful = ceil_div(IN_FLIGHT_BYTES, self.stage_bytes) + MAX_STAGES * (
            self.tokens > FEW_TOKENS
        )
        return least(least(room // self.stage_bytes, useful), MAX_STAGES)

    def slots(self, card: Card) -> int:
        """Clusters that run at once. Those of four leave some multiprocessors out."""
        usable = card.num_sms - (self.blocks >= 4) * (card.num_sms // 11)
        return usable // self.blocks
