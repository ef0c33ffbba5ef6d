"""From a dataset's files to rows of text, with some held out, and each step's batch of them."""
