"""Users' own rewards, tools and losses: loading them, and the processes that run them."""
