"""`regraft chat`: which models are meant, a conversation with each, and how the replies are shown."""
