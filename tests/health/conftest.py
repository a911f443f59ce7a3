import gc

import pytest


@pytest.fixture
def no_scaler():
    """Drop the gradient scalers that earlier tests have left for the garbage collector."""
    gc.collect()
