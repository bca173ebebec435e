import pytest


@pytest.fixture(params=["llvm", "numpy", "torch"])
def backend(request):
    return request.param


@pytest.fixture(params=["auto", "numpy"])
def traced_or_eager(request):
    """The back end for a numpy function, which "auto" compiles."""
    return request.param
