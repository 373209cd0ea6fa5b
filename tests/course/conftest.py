import pytest
from site_tools import site_with


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return site_with(tmp_path_factory.mktemp("site"), "paging/02_*", "kernels/02_*", "kernels/04_*")
