"""What the families' published formats share, and the experiment that reads any of them."""
