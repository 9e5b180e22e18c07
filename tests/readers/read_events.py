"""Prints each curve of an event folder as TensorBoard's loader sees it: tag, then step=value."""

import sys

from tensorboard.backend.event_processing.plugin_event_accumulator import (  # type: ignore
    EventAccumulator,
)
from tensorboard.util.tensor_util import make_ndarray  # type: ignore

events = EventAccumulator(sys.argv[1], size_guidance={"tensors": 0})
events.Reload()
for tag in events.Tags()["tensors"]:
    points = [f"{e.step}={make_ndarray(e.tensor_proto).item():g}" for e in events.Tensors(tag)]
    print(f"{tag}:", *points)
