"""The families that use `mma.sync`, and so run on every card from sm_80 on."""
