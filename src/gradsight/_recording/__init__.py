"""Turns the steps that an adapter reports into a run on disk."""
