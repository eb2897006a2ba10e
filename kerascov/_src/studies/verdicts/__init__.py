"""What each study's table says of its paper, and of our own controls."""
