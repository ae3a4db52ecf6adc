import pytest

from keenvl.engine.loop import Loop
from keenvl.engine.runner import Runner
from keenvl.engine.sampler import Download
from keenvl.modeling.runnable import Runnable


@pytest.fixture
def batches(monkeypatch):
    """Each that the runner is given."""
    seen, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, batch, **options: seen.append(batch) or run(self, batch, **options))
    return seen


@pytest.fixture
def encoded(monkeypatch):
    """Each visual that the engine gives a tower."""
    seen, encode = [], Runnable.encode
    monkeypatch.setattr(Runnable, "encode", lambda self, visuals: seen.extend(visuals) or encode(self, visuals))
    return seen


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("keenvl.engine.budget.PAGE_SIZE", 4)


@pytest.fixture(params=["in step", "ahead"])
def with_and_without_running_ahead(request, monkeypatch):
    """As on a GPU, the second queues each step before the last one's tokens have arrived."""
    if request.param == "ahead":
        monkeypatch.setattr(Loop, "runs_ahead", True)
        monkeypatch.setattr(Download, "has_arrived", False)
