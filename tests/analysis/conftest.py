import pytest

from capsjax.analysis import Study


@pytest.fixture(scope="session")
def study(run):
    return Study(run)
