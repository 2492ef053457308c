"""Input: sources of documents feed one packer."""
