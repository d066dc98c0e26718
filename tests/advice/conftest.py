import re

import pytest

from advice.sites import find


def pytest_configure(config):
    config.addinivalue_line("markers", "advice(file, words): follows that advice; see tests/advice/sites.py")


class Told:
    """Collects what a test was told. `told(call, ...)` is the error of a call; `told.text(...)` takes any message."""

    def __init__(self):
        self.messages = []

    def __call__(self, call, /, *arguments, **options):
        with pytest.raises(Exception) as caught:
            call(*arguments, **options)
        self.error = caught.value
        return self.text(str(caught.value))

    def text(self, message):
        self.messages.append(message)
        return message


@pytest.fixture
def told():
    return Told()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test passes only if it was really given each piece of advice that it claims to follow."""
    result = yield
    for mark in item.iter_markers("advice"):
        site = find(*mark.args)[0]
        messages = item.funcargs["told"].messages
        assert any(re.search(site.pattern, message, re.DOTALL) for message in messages), f"{site}\nis not in {messages}"
    return result
