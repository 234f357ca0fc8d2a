"""Takes a Python frame out of `torch.ops.pmpp.<op>(...)`."""

from torch._ops import OpOverloadPacket


def call_directly(packet: OpOverloadPacket) -> None:
    """Makes calling `packet` call its C++ function, which is all that its `__call__` would do.

    That method exists for ops that take script objects. Overload matching and `__torch_function__`
    are both in C++, so only the time changes. No other library's packets are touched.
    """
    members = {"__call__": staticmethod(packet._op), "__module__": OpOverloadPacket.__module__}
    packet.__class__ = type(OpOverloadPacket.__name__, (OpOverloadPacket,), members)
