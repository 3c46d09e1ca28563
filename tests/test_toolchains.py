import pytest

from tests.toolchains import Tool, require

ABSENT = [Tool("a tool", "apt install tool", probe) for probe in ("no-such-tool", "exit 1")]


@pytest.mark.parametrize("tool", ABSENT, ids=["not on the path", "silently broken"])
@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)], ids=["user", "CI"])
def test_an_absent_tool_skips_for_a_user_and_fails_in_ci(tool, required, outcome, monkeypatch):
    monkeypatch.setenv("REQUIRE_TOOLCHAINS", required)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="apt install tool") as raised:
        require(tool)
    assert raised.type is outcome.Exception


def test_a_tool_whose_probe_passes_is_present():
    assert Tool("a shell", "", "test -s probe.c").is_present
