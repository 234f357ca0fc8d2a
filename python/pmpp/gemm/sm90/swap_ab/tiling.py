"""The ways in which the kernel can cover a product, and the shared memory that each needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pmpp.core.card import Card
from pmpp.core.geometry import ceil_div
from pmpp.gemm.product import K_BLOCK_BYTES

#: An atom is the 64 weights that one wgmma takes. It takes tokens in steps of 8.
ATOM, STEP = 64, 8
#: The table of groups may take this many entries of shared memory from the stages.
MAX_GROUPS = 4096
#: The products in a joined launch, as in `JoinedParams`.
MAX_JOINED = 3
#: More stages gain nothing, and each has barriers to set up.
MAX_STAGES = 32
#: With so few tokens DRAM is the limit, and more bytes in flight for a CTA only queue longer.
FEW_TOKENS, IN_FLIGHT_BYTES = 16, 112 << 10
#: The epilogue writes a tile in subtiles of this many tokens.
SUBTILE_TOKENS = 32
#: Shared memory for the barriers, and for each consumer's epilogue, which doubles if TMA stores.
BARRIER_BYTES, EPILOGUE_BYTES = 1024, 8192


class Tiling(NamedTuple):
    """A CTA's tile, and its cluster. To compare many at once, the fields may be arrays."""

    tokens: int
    #: The weights that are loaded for each atom, and the atoms of each consumer warpgroup.
    atom_rows: int = ATOM
    atoms: int = 1
    consumers: int = 1
    #: Whether two consumers take turns at tiles. Otherwise each takes half of a wider one.
    ping_pong: bool = False
    #: The CTAs of a cluster along M, which share weights, and along N, which share tokens.
    cluster_m: int = 1
    cluster_n: int = 1
    #: The k_blocks in a stage.
    k_blocks: int = 1
    #: Whether one CTA adds up all the chunks of K, so that no reduce step follows.
    reduces_in_cta: bool = False
    splits: int = 1
    #: Whether `a` takes the place of the weights, which gives N the steps of 8 and M those of 64.
    swapped: bool = False

    @property
    def tile_atoms(self) -> int:
        return self.atoms * (self.consumers - self.ping_pong)

    @property
    def weights(self) -> int:
        """The weights in a tile."""
        return self.tile_atoms * self.atom_rows

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def stage_bytes(self) -> int:
        return (self.weights + self.tokens) * self.k_blocks * K_BLOCK_BYTES

    def pipeline_offset(self, stores_by_tma: bool) -> int:
        return BARRIER_BYTES + self.consumers * EPILOGUE_BYTES * (1 + stores_by_tma)

    def tail_bytes(self, groups: int) -> int:
        """After the stages come the table of groups, and room for wgmma to read a whole atom."""
        return max(8 * (groups + 1), (ATOM - self.atom_rows - self.tokens) * K_BLOCK_BYTES)

    def stages(self, card: Card, other_bytes: int, minimum: Callable[..., Any] = min) -> Any:
        """As many as fit beside `other_bytes`. For arrays, `minimum` is `np.minimum`."""
        size = self.stage_bytes
        useful = ceil_div(IN_FLIGHT_BYTES, size) + MAX_STAGES * (self.tokens > FEW_TOKENS)
        return minimum(minimum((card.shared_memory - other_bytes) // size, useful), MAX_STAGES)
