"""`restrict` for PyTorch. `step_hooks` applies one of two `strategies` to each `block`."""
