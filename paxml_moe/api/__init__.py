"""`paxml_moe.train` and `paxml_moe.load`: the launcher's work, called from Python."""
