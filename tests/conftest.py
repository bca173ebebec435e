import atexit
import os
import signal
import tempfile

import matplotlib
import torch

# One kernel cache for the run, which its workers and their children inherit.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _KERNELS = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["OPTCONTROL_CACHE_DIR"] = _KERNELS.name
    atexit.register(_KERNELS.cleanup)

matplotlib.use("Agg")
torch.set_num_threads(1)
# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
