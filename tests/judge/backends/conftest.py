import pytest

from pt2kit._judge.backends.worker import stop_idle_workers


@pytest.fixture(scope="package", autouse=True)
def _no_worker_outlives_these_tests():
    yield
    stop_idle_workers()
