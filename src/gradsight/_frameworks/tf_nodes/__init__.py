"""What TensorFlow's ops mean, whether they ran eagerly or stand in a graph."""
