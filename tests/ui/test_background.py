import threading
import types

import pandas as pd
import pytest
from matplotlib.figure import Figure

from workbench import InputError
from workbench.errors import StoppedError
from workbench.runner import pool
from workbench.ui.background import Later
from workbench.ui.tool import Tool


def result(text):
    return types.SimpleNamespace(table=pd.DataFrame({"name": [text]}), figure=lambda: Figure((1, 1)))


def test_a_tool_shows_its_result_and_never_as_that_of_a_later_run():
    answers = [result("<i>")]

    def work(stop):
        if not answers:
            raise InputError("sizes=<0>: too small")
        return answers.pop()

    tool = Tool("Title", "Question?", [], work)
    tool.run().wait(30)
    assert "<img" in tool._output.value and "&lt;i&gt;" in tool._output.value
    assert tool._output.value in tool._snapshot.html
    with pytest.raises(InputError):
        tool.run().wait(30)
    assert "sizes=&lt;0&gt;: too small" in tool._bar.error.value
    assert (tool.result, tool._output.value, tool._snapshot.html) == (None, "", "")
    assert not tool._bar.run_button.disabled


def test_stop_reaches_the_work_and_a_second_run_starts_nothing():
    calls = []

    def work(stop):
        calls.append(stop.wait(30))
        raise StoppedError

    tool = Tool("Title", "Question?", [], work).run().run()
    with pytest.raises(TimeoutError):
        tool.wait(0.01)
    tool._bar.stop_button.click()
    assert tool.wait(30) is None
    assert calls == [True] and "Stopped" in tool._bar.status.value


def test_drawing_waits_for_whoever_has_the_ranks():
    threads = []
    later = Later(lambda: threads.append(threading.current_thread()), idle=True)
    with pool.lock:
        later.request()
        later.request()
        assert not later.wait(0.1) and threads == []
        later.flush()
    assert later.wait(30)
    assert threads == [threading.current_thread()]
