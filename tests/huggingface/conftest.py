import logging

import pytest


@pytest.fixture
def transformers(caplog, monkeypatch):
    """The library. Whatever it warns of is in `caplog`."""
    module = pytest.importorskip("transformers")
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    return module
