import pytest

import fa_fused
from support.compiling import DEVICE, PLAN
from support.generating import compiled_copy, plain_model


@pytest.fixture
def our_backend(interpreted_on_cpu):
    return fa_fused.backend(**PLAN)


@pytest.fixture
def backend(request):
    """For tests of the loops. On a CPU, only the long mode takes the time to run our passes."""
    is_full = DEVICE == "cuda" or request.config.getoption("--long")
    return request.getfixturevalue("our_backend") if is_full else "eager"


@pytest.fixture
def pair(backend):
    """A compiled model, and the plain one that it is a copy of."""
    plain = plain_model()
    return compiled_copy(plain, backend), plain
