"""What all Hopper families need to know of the hardware: TMA's tensor maps, and clusters."""

from typing import Any

from pmpp.core.card import Card
from pmpp.core.geometry import VECTOR_BYTES
from pmpp.gemm.product import View


def tensor_layout(
    view: View,
    batch: tuple[int, int],
    sizes: tuple[int, int, int],
    strides: tuple[int, int],
    box: tuple[int, int, int],
) -> tuple[int, ...]:
    """The fields of a `TensorLayout` of five dimensions: three as given, and then the batch's two.

    The first dimension is contiguous. TMA wants a valid stride even where the size is one.
    """
    steps = [stride or VECTOR_BYTES for stride in (*strides, view.inner, view.outer)]
    return (view.itemsize, *sizes, *view.stored(batch), *steps, *box)


def max_clusters(cluster_size: Any, card: Card) -> Any:
    """The clusters that run at once. Those of four leave some SMs of each GPC unused."""
    return (card.num_sms - (cluster_size >= 4) * (card.num_sms // 11)) // cluster_size
