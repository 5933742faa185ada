"""What TFLite Micro's own kernels run."""

MAX_CONCATENATION_INPUTS = 10
