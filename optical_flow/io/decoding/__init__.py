"""The decoders behind `read_video`, one for each kind of input."""
