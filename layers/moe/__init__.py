"""Mixture of experts: a router, a dispatch and the experts, each a template."""
