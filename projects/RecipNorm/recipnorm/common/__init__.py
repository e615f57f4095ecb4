"""What `gnas` and `recipnorm` both stand on: errors, files, images, checkpoints and signals."""
