"""What lets processors run on a GPU while the host goes on."""
