import atexit
import gc
import os
import signal
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module

import pytest

# One kernel cache for the run, which its workers and their children inherit.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _KERNELS = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["OPTCONTROL_CACHE_DIR"] = _KERNELS.name
    atexit.register(_KERNELS.cleanup)

os.environ["MPLBACKEND"] = "agg"
# The workers fill the cores, so a library's own threads would only wait for each other.
os.environ.update({f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")})
# Without bytecode, every worker and every child would compile the packages anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

# What a stock GPU machine may lack. A test that needs one of them is then skipped, with its name.
MAY_BE_MISSING = {"av", "cv2", "dask", "distributed", "hypothesis", "imagecodecs", "llvmlite"}
MAY_BE_MISSING |= {"matplotlib", "PIL", "platformdirs", "psutil", "safetensors", "tifffile"}
MAY_BE_MISSING |= {"control", "piqp", "torchdiffeq", "tqdm", "typer"}


@contextmanager
def skipping_what_is_missing():
    try:
        yield
    except Exception as error:
        cause = error
        while cause is not None and not isinstance(cause, ModuleNotFoundError):
            cause = cause.__cause__
        if cause is not None and (name := (cause.name or "").partition(".")[0]) in MAY_BE_MISSING:
            try:
                import_module(name)
            except ModuleNotFoundError:
                pytest.skip(f"needs {name}", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_what_is_missing():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests last for the whole run, so the cycle collector need never scan them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with skipping_what_is_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_what_is_missing():
        return (yield)
