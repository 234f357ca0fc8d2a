"""`pmpp.replay`: launch-bound code as CUDA graphs over the caller's own buffers."""
