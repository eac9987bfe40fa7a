import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def llama_directory(tmp_path_factory):
    from tests.runners.earlyexit.samples import save_model

    return save_model(tmp_path_factory.mktemp("llama"))
