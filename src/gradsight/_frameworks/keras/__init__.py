"""What Keras 3 and tf_keras objects mean, on any backend."""
