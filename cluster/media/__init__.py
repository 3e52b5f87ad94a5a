"""Pictures, video and sound as users send and receive them."""
