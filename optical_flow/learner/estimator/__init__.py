"""The flow F(z, w) of a pair of frames: matched, selected and refined from coarse to fine."""
