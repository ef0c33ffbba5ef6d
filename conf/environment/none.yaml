name: none  # an episode is a single turn, unless one of the next four is set
tools: null  # a list of FILE.py:FUNCTION, as TRL's tools; they are not sandboxed
factory: null  # a FILE.py:CLASS whose methods are tools, as TRL's environment_factory
dialogue: null  # a FILE.py:CLASS whose step(text) returns the next user message, or None to end
agent: null  # a FILE.py:FUNCTION that plays a whole episode, and calls the model through OpenAI's API
max_turns: null  # the model's turns in an episode; null goes on up to sampling.max_new_tokens, or 100 for an agent
timeout: 60  # seconds for one call, or for an agent between two calls to the model
max_output: 8000  # characters of a result or a reply; the rest is cut, and the model is told
workers: 256  # processes at most: calls at a time, or with a class or an agent, episodes at a time
