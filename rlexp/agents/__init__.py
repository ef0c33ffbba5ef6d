"""Agents: users' programs that call the model through the endpoint, and what they asked."""
