"""The texture gate's network, and what it is trained on."""
