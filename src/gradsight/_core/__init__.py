"""The words that every other part speaks. Nothing here knows a framework or a file."""
