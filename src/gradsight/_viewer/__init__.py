"""The viewer: one page, served live, exported as a file, or shown in a notebook."""
