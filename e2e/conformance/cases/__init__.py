"""Fixed statements, in the `.sql` files of this folder, that must get PostgreSQL's answers."""
