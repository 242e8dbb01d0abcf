import gc
import logging
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

# The tests spend their time compiling. Those of the installed wheel run fully optimised code.
QUICKLY = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] = f"{QUICKLY} {os.environ.get('XLA_FLAGS', '')}"
jax.config.update("jax_num_cpu_devices", 2)
logging.getLogger("capsjax").setLevel(logging.INFO)  # capsjax then leaves its log to `caplog`
# Tracing makes millions of objects, and each full collection walks all that JAX has cached.
gc.set_threshold(100_000, 20, 100)


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Keeps the tests out of the user's datasets and caches."""
    os.environ["TFDS_DATA_DIR"] = str(tmp_path_factory.mktemp("tfds"))
    os.environ["CAPSJAX_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    # Many tests compile the same small networks, in any worker and in processes of their own.
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    for name, value in {
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", f"{shared}/jax"),
        "jax_persistent_cache_min_compile_time_secs": 0,  # reading even one operation is quicker
    }.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of class folders, with train and test parts."""
    from tests.tiny import write_pictures

    return write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def run(tmp_path_factory, pictures):
    """A finished run on `pictures`. Tests that change it work on a copy."""
    import capsjax
    from tests.tiny import tiny_config

    folder = tmp_path_factory.mktemp("runs") / "tiny"
    capsjax.train(tiny_config(pictures), folder)
    return folder
