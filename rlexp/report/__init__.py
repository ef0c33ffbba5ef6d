"""From run folders to plots, verdicts and a page. Nothing here imports torch."""
