"""Reading text, pictures and logs within limits, and keeping secrets out of what is written."""
