"""The experts of one device as one op, `api.expert_mlp`, and its back ends."""
