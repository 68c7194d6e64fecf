"""One rule a file, named after its code. Each registers itself, so none is listed anywhere."""
