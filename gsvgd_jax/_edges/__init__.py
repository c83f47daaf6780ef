"""Where the library meets files, figures and the shell."""
