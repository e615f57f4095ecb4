"""VOC average precision, and the results of a run."""
