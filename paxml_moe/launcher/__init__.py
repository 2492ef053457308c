"""The command line: flags, the devices that they ask for, and the modes."""
