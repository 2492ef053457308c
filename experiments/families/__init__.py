"""One module for each model family: its templates, its published sizes and its published format."""
