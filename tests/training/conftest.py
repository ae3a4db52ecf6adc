import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Trainer collects garbage at each start, and walking the imported libraries takes longer than training does."""
    gc.freeze()
    yield
    gc.unfreeze()
