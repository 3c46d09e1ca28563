from tests.conftest import private_cache_and_lock  # noqa: F401
