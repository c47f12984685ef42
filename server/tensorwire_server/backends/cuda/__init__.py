"""The ``cuda`` back end: kernels in ``.cu`` files, and the device that runs them."""
