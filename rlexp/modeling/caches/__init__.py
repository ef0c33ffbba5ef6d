"""What decoding keeps of each sequence: keys and values, and recurrent states."""
