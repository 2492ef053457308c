"""The machine and the process: its hardware, its fellow processes, and text for its output."""
