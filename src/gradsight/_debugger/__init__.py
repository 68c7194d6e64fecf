"""The interactive debugger: a prompt over a snapshot of the running step."""
