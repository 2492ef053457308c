"""The back end that sorts, multiplies and combines in separate kernels. It takes any maths."""
