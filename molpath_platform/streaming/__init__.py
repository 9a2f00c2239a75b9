"""Feed batches of images to a network on a device, while other threads and processes read."""
