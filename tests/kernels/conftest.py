import pytest
from kernel_harness import simulated_process


@pytest.fixture(scope="module")
def simulate():
    with simulated_process() as call:
        yield call
