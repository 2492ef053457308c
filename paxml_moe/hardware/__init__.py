"""The accelerators that we know, and topologies of them as devices that their compilers accept."""
