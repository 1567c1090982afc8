"""What a network is trained to do. One file a task."""
