"""What turns prompts into scored rollouts: turns of sampling, tool calls and rewards."""
