"""From a dataset's rows to token ids, packs and rewards."""
