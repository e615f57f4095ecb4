"""Training: one phase, the sequence of phases, checkpoints and processes."""
