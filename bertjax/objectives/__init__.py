"""What a network is pretrained to do. One file an objective."""
