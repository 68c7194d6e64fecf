"""What several rules read: of one `step`, of a recorded `run`, and from either a `head`."""
