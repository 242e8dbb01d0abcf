import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Keeps the tests out of the user's datasets and caches."""
    os.environ["TFDS_DATA_DIR"] = str(tmp_path_factory.mktemp("tfds"))
    os.environ["CAPSJAX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
