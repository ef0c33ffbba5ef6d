name: none  # an episode is a single turn, unless one of the next three is set
tools: null  # a list of FILE.py:FUNCTION, as TRL's tools; they are not sandboxed
factory: null  # a FILE.py:CLASS whose methods are tools, as TRL's environment_factory
dialogue: null  # a FILE.py:CLASS whose step(text) returns the next user message, or None to end
max_turns: null  # the model's turns in an episode; null goes on up to sampling.max_new_tokens
timeout: 60  # seconds for one call
max_output: 8000  # characters of a result or a reply; the rest is cut, and the model is told
workers: 256  # processes at most: calls at a time, or with a class, episodes at a time
