"""An HTTP server with OpenAI's Chat Completions and Responses APIs. It knows of no model."""
