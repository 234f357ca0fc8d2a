"""fp32 arithmetic inside Inductor's loops, which rounds exactly where it is told to.

Inductor keeps a 16-bit value in fp32 until it is stored, and Triton contracts a product and a sum
into one fma. So what is fused would decide the bits. No compiler rewrites a PTX instruction that
names its rounding.
"""

import torch

from pmpp.torch_private.inductor import Value, ops

FP32 = torch.float32


def ptx(instruction: str, *operands: Value | float) -> Value:
    """One instruction, such as `mul.rn`, on fp32 registers."""
    values = [ops.constant(x, FP32) if isinstance(x, int | float) else x for x in operands]
    return _instruction(instruction, values)


def _instruction(name: str, values: list[Value]) -> Value:
    registers = ", ".join(f"${index}" for index in range(len(values) + 1))
    return ops.inline_asm_elementwise(
        *values,
        asm=f"{name}.f32 {registers};",
        constraints="=f" + ",f" * len(values),
        dtype=FP32,
    )


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """`value` as a tensor of `dtype` would hold it, widened to fp32 again."""
    value = ops.to_dtype(value, FP32)
    if dtype == FP32:
        return value
    return ops.to_dtype(ops.to_dtype(value, dtype, use_compute_types=False), FP32)


def as_stored(value: Value, own: torch.dtype, dtype: torch.dtype) -> Value:
    """An element of a tensor of dtype `own`, cast to `dtype`, whatever produced it.

    Inductor would drop the rounding of a constant or an index, which the `mov` hides from it.
    """
    value = ptx("mov", ops.to_dtype(value, FP32))
    for each in dict.fromkeys((own, dtype)):
        if each in (torch.float16, torch.bfloat16):
            value = rounded(value, each)
    return value
