"""The families that use Hopper's TMA and `wgmma`."""
