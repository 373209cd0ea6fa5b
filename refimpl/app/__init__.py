"""The application: the command, the server, and the set-up that they share. The reference needs none of it."""
