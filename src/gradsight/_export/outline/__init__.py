"""A large model in a few dozen rows, for the terminal and for the page.

`tree` groups the layers by their names, and `blocks` finds the groups that repeat. `twins` and
`outliers` pick the layers to leave out and to show. `folding` puts it together.
"""
