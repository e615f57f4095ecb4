"""Finding, reading and loading datasets. Importing this package does not import torch."""
