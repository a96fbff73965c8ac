"""One training loop for built-in and user networks, with Keras and PyTorch backends."""
