import pytest
from scripted_model import talking_checkpoint
from server_tools import serving


@pytest.fixture(scope="session")
def talking(tmp_path_factory):
    return talking_checkpoint(tmp_path_factory.mktemp("served") / "talking")


@pytest.fixture(scope="session")
def server(talking, device):
    """With the original's flags."""
    flags = ["--max-ctx", 4096, "--kvflash", 512, "--queue", 2, "--max-body", "1MiB", "--device", device]
    with serving(talking, *flags) as server:
        yield server
        assert "Traceback" not in server.log
