"""Pure keep-policies over plain records, and the one function that deletes."""
