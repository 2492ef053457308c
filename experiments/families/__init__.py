"""One module for each model family: its templates, and its published sizes."""
