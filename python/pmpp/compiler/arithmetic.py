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
        constraints="=r" + ",f" * len(values),
        dtype=FP32,
    )


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """An fp32 `value` as a tensor of `dtype` would hold it, widened to fp32 again."""
    if dtype == FP32:
        return value
    if dtype == torch.bfloat16:
        # A bf16 with a zero packed below it is its own fp32. The plain cast is four times slower.
        return ptx("cvt.rn.bf16x2", value, 0)
    return ops.to_dtype(narrowed(value, dtype), FP32)


def widened(value: Value, own: torch.dtype | None) -> Value:
    """In fp32. A needless cast is left out, since Inductor splits loops that have many steps."""
    return value if own == FP32 else ops.to_dtype(value, FP32)


def packed_sum(a: Value, b: Value, dtype: torch.dtype) -> Value:
    """Adds in 16 bits, two elements to an instruction. The bits are those of a rounded fp32 sum."""
    total = ops.add(narrowed(a, dtype), narrowed(b, dtype))
    return ops.to_dtype(narrowed(total, dtype), FP32)


def narrowed(value: Value, dtype: torch.dtype) -> Value:
    """`value` in a 16-bit register."""
    return ops.to_dtype(value, dtype, use_compute_types=False)


def as_stored(value: Value, own: torch.dtype, dtype: torch.dtype) -> Value:
    """An element of a tensor of dtype `own`, cast to `dtype`, whatever produced it.

    Inductor would drop the rounding of a constant or an index, which the `mov` hides from it.
    """
    value = ops.to_dtype(value, FP32)
    for each in dict.fromkeys((own, dtype)):
        if each in (torch.float16, torch.bfloat16):
            value = rounded(ptx("mov", value) if each == torch.float16 else value, each)
    return value
