"""Token ids as arrays: batches, their micro-batches, and packs that share prefixes."""
