"""Hugging Face model folders, in and out. What each family's files hold is a `Format`."""
