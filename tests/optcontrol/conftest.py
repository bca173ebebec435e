import pytest


@pytest.fixture(params=["llvm", "numpy", "torch"])
def backend(request):
    return request.param
