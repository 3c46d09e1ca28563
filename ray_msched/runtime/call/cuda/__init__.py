"""Loading and launching kernels on a GPU, through the driver's API."""
