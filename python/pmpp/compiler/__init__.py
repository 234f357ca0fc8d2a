"""What Inductor is taught: to fuse pmpp's ops, and in the mode to compute as eager code does."""


def install() -> None:
    """Call this once Inductor is imported. Until then, importing the passes would take seconds."""
    from pmpp.compiler import passes

    passes.install()
