"""Device kernels. Each has one interface, and a back end for each kind of device."""
