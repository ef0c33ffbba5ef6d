"""`rlexp doctor`: a short probe that says where a model, layout or backend goes wrong."""
