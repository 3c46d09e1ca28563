from tests.conftest import settings_for_tests  # noqa: F401
