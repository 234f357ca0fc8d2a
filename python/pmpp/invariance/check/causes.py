"""The usual reasons for a difference, as far as a call shows them."""

from collections.abc import Iterator

from pmpp.invariance.check.batch import LENGTHS, MASK, POSITIONS, Batch
from pmpp.invariance.check.rows import Part
from pmpp.invariance.state import is_batch_invariant_enabled


def likely_causes(batch: Batch, comparison: str, part: Part, repeats: bool) -> Iterator[str]:
    """`repeats` says whether a second run of the same call had the bits of the first."""
    generates = batch.method == "generate"
    if not repeats:
        yield (
            "Two runs of the same call differ, as they do with dropout or sampling. "
            "Call model.eval(), and sample with pmpp.sample or not at all."
        )
    if comparison in ("padding", "packing") and part.tokens:
        is_shifted = part.tokens[-1] >= len(part.tokens)
        if is_shifted and POSITIONS not in batch.named and not generates:
            layout = "left padding" if comparison == "padding" else "packing"
            yield (
                f"With {layout} and no {POSITIONS}, a token has another position than it has "
                f"alone. Pass {POSITIONS} that count each sequence's own tokens."
            )
        if generates and part.tokens[-1] < part.width - 1:
            yield "With right padding, generate goes on from a padded place. Pad on the left."
    if comparison == "packing":
        if MASK in batch.named and batch.named[MASK].dim() == 2:
            yield f"With an {MASK}, packed sequences see each other in transformers. Drop it."
        elif MASK not in batch.named and LENGTHS[0] not in batch.named:
            yield (
                "Packed sequences may see each other. Outside the mode, transformers keeps them "
                "apart only with use_cache=False."
            )
    modules = () if batch.root is None else batch.root.modules()
    if any(each.training and "BatchNorm" in type(each).__name__ for each in modules):
        yield "Batch norm in training mixes the rows. Call model.eval()."
    if not is_batch_invariant_enabled():
        yield "The mode is off, so torch chooses its kernels by shape. Use pmpp.batch_invariant()."
    if not any(x.is_cuda for x in batch.named.values()):
        yield "The inputs are not on a GPU, and the mode leaves CPU tensors alone."
