"""What any of rlexp's processes needs: stop signals, streams, threads and heartbeats."""
