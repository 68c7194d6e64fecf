"""Event files as TensorBoard's own reader sees them."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def curves(folder):
    events = read_events(folder)
    tags = events.Tags()["scalars"]
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in tags}
