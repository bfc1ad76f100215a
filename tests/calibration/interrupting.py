"""Stopping a calibration part of the way through, as Ctrl-C would."""

from contextlib import contextmanager

import pytest

from fp8q._calibration.store import LayerStore


@contextmanager
def interrupted_at_the_last_layer():
    """The block must calibrate. It is stopped with every layer but the last one finished."""
    finish = LayerStore.finish_layer

    def finish_or_stop(store, layer, is_last=False):
        if is_last:
            raise KeyboardInterrupt
        finish(store, layer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LayerStore, "finish_layer", finish_or_stop)
        yield
