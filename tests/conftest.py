import signal

import matplotlib
import torch

matplotlib.use("Agg")
torch.set_num_threads(1)
# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
