"""The Hugging Face format of each family. Closely related families share a module."""
